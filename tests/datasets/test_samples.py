"""The text and the photographs that ship in the package."""

import numpy as np
import pytest

import nbflow as nf


def test_the_novel_is_whole_and_makes_a_data_set():
    text = nf.datasets.pride_and_prejudice()
    assert len(text) == 684_768 and text.isascii()
    assert "It is a truth universally acknowledged" in text[:100]
    assert text.endswith("had been the means of uniting them.\n")
    assert len(nf.datasets.characters(text, 8).vocabulary) == 75


@pytest.mark.parametrize("name", ["cat", "coffee", "rocket"])
def test_a_photograph_is_in_colour_at_the_size_asked_for(name):
    picture = nf.datasets.photograph(name, (20, 30))
    assert (picture.shape, picture.dtype) == ((3, 20, 30), np.float32)
    assert 0 <= picture.min() < picture.max() <= 1
    red, _, blue = picture.mean(axis=(1, 2))
    assert (blue > red) == (name == "rocket"), "only the rocket stands before a blue sky"


def test_an_unknown_photograph_lists_the_known_ones():
    with pytest.raises(nf.GraphError, match="cat, coffee, rocket"):
        nf.datasets.photograph("dog")
