"""Big graphs become few boxes, and blocks open on request."""

import re

import numpy as np
import pytest

import nbflow as nf
from benchmarks import workloads
from benchmarks.drawing import chain, fan, tangle
from tests.viz.graphs import Block, lines, mlp, rnn, texts, titles, transformer

pytest.importorskip("pygraphviz", exc_type=ImportError)

from nbflow.viz.graph import layout


def test_an_rnn_of_200_steps_is_one_block():
    picture = nf.draw(rnn(200)[0])
    assert len(picture.diagram.boxes) < 15
    assert len([text for text in texts(picture.svg) if "x200" in text]) == 1
    assert [arrow.head.title for arrow in picture.diagram.arrows if arrow.flow == "next"] == [
        "matmul"
    ]


def test_the_gpt_workload_is_folded_with_its_parameters():
    picture = nf.draw(workloads.graph("gpt")[0])
    assert len(picture.diagram.boxes) < 40
    assert "block0 … block3 x4" in picture.dot
    assert "793,088 parameters" in picture.dot


def test_a_transformer_shows_one_block_with_its_layers_folded():
    loss, feeds = transformer()
    picture = nf.draw(loss, feeds=feeds, grads=True)
    assert titles(picture).count("attention") == 1
    count, value, gradient = lines(picture, "query: Dense")
    assert (count, "±" in value, gradient[:9]) == ("72 parameters", True, "grad norm")
    assert "Block x6" in picture.dot
    assert "tensors" not in picture.dot


def test_depth_counts_the_open_levels():
    loss, _ = mlp()
    assert "Sequential" in titles(nf.draw(loss, depth=0))
    assert "layers.0: Dense" in titles(nf.draw(loss, depth=1))
    assert titles(nf.draw(loss, depth=2)).count("matmul") == 2


def test_blocks_open_and_fold_by_name():
    picture = nf.draw(mlp()[0], depth=1)
    opened = picture.open("layers.2")
    assert (picture.folded, opened.folded) == (
        ["Sequential/layers.0", "Sequential/layers.2"],
        ["Sequential/layers.0"],
    )
    assert opened.fold("layers.2").dot == picture.dot
    with pytest.raises(nf.GraphError, match=r"Choose from: Sequential/layers\.0, "):
        picture.open("layers")


def test_layers_of_different_sizes_are_not_a_repeat():
    layers = [nf.nn.Dense(n, n + 1) for n in range(1, 12)]
    picture = nf.draw(nf.nn.Sequential(*layers)(nf.ones((1, 1))))
    assert len(picture.folded) == 11


def test_a_loop_is_a_block_whose_carry_goes_round():
    total, _ = nf.scan(lambda c, x: (c * x, None), nf.constant(1.0), nf.placeholder((7,)))
    picture = nf.draw(total)
    assert "scan x7" in texts(picture.svg)
    assert [(a.tail.title, a.head.title) for a in picture.diagram.arrows if a.flow == "next"] == [
        ("multiply", "carry")
    ]


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", [chain, tangle, fan])
def test_any_big_graph_folds(build, count):
    picture = nf.draw(build(count))
    assert len(picture.diagram.boxes) < 20
    assert "<svg" in picture._repr_html_()


def test_too_many_arrows_give_a_message_instead():
    page = nf.draw(tangle(5000), depth=9)._repr_html_()
    assert "arrows. Give a smaller depth=" in page
    assert "5,000 ops" in page


def test_a_layout_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(layout, "TIME_LIMIT", 0.001)
    assert "not laid out within" in nf.draw(mlp()[0])._repr_html_()


def test_a_branch_that_computes_nothing_is_no_block():
    x = nf.placeholder(())
    picture = nf.draw(nf.cond(x > 0, nf.exp, lambda x: x, x), depth=1)
    assert picture.folded == ["cond/if_true"]


def test_a_layout_engine_that_cannot_load_names_what_to_install(monkeypatch, tmp_path):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('libgobject is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(nf.GraphError, match=r"libgobject is missing\. .*apt-get install libglib"):
        layout.render_svg("digraph { a -> b }")


@pytest.mark.parametrize("how", ["causal", "mask", "axis"])
@pytest.mark.parametrize("alike", [True, False])
def test_only_blocks_that_are_alike_fold_as_repeats(how, alike):
    h = nf.placeholder((2, 4, 4))
    for odd in [False, False, False, not alike, not alike, not alike]:
        with nf.scope("block"):
            for _ in range(2):
                h = nf.nn.LayerNorm(4)(nf.tanh(nf.nn.Dense(4, 4)(h)))
            options = {"causal": {"causal": odd}, "mask": {"mask": np.tri(4, k=odd, dtype=bool)}}
            h = nf.attention(h, h, h, **options.get(how, {}))
            h = nf.softmax(h, axis=1 if odd and how == "axis" else 2)
    folded = nf.draw(h, depth=0).folded
    assert folded == (["block x6"] if alike else ["block x3", "block x3#2"])


def test_a_large_model_opens_only_as_far_as_fits_a_screen():
    model = nf.nn.Sequential(nf.nn.Embedding(2**17, 8), *[Block() for _ in range(6)])
    picture = nf.draw(nf.mean(model(nf.placeholder(("batch", "time"), "int64"))))
    assert "layers.0: Embedding" in titles(picture) and "query: Dense" not in titles(picture)
    assert float(re.search(r'height="([\d.]+)pt', picture.svg)[1]) * 4 / 3 < 1080


@pytest.mark.parametrize("depth", [None, 1, 2, 9])
def test_one_repeat_leads_into_the_next(depth):
    blocks = [Block() for _ in range(6)]
    for block in blocks[:3]:
        block.attend.causal = True
    x = nf.placeholder(("batch", "time", 8), name="x")
    picture = nf.draw(nf.mean(nf.nn.Sequential(*blocks)(x)), depth=depth)
    assert picture.dot.count("Block x3") >= 2
    reached = {box for box in picture.diagram.boxes if box.title == "x"}
    for _ in picture.diagram.boxes:
        reached |= {arrow.head for arrow in picture.diagram.arrows if arrow.tail in reached}
    assert "mean" in {box.title for box in reached}


def test_the_titles_of_frames_are_drawn_over_the_arrows():
    svg = nf.draw(mlp()[0]).svg
    for title in ("Sequential", "layers.0: Dense", "layers.2: Dense"):
        assert sum(text.startswith(title) for text in texts(svg)) == 1
        assert svg.index(f">{title}") > svg.rindex('class="edge"')
