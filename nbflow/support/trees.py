"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The leaves of `tree` in order, and its structure. `None` is a tree with no leaves."""
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves)


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    """A tree of the given structure that holds `leaves`."""
    return _put_together(structure, iter(leaves))


def _take_apart(tree: Any, leaves: list[Any]) -> Hashable:
    if isinstance(tree, (list, tuple)):
        return type(tree), None, tuple([_take_apart(child, leaves) for child in tree])
    if isinstance(tree, Mapping):
        return dict, tuple(tree), tuple([_take_apart(child, leaves) for child in tree.values()])
    if tree is None:
        return None
    leaves.append(tree)
    return ...


def _put_together(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is ...:
        return next(leaves)
    if structure is None:
        return None
    container, keys, children = structure
    items = [_put_together(child, leaves) for child in children]
    if container is dict:
        return dict(zip(keys, items, strict=True))
    return container(*items) if hasattr(container, "_fields") else container(items)
