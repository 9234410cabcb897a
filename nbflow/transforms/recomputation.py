"""`recompute`: trading time for memory in the backward pass.

It only marks the nodes that a call builds, so the graph and its gradients are the usual ones. The
compiler acts on the marks (`compiler/memory/recomputing.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nbflow.ir import origin
from nbflow.ir.graph import Node
from nbflow.transforms import bodies


def recompute(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose inner values the backward pass computes again instead of keeping them.

    `fn` is a function or a module. Only its arguments stay in memory, for the price of running it
    twice. Results, random draws and running statistics are the same as without.

    >>> block = nf.recompute(nn.Sequential(nn.Dense(8, 32), nf.gelu, nn.Dense(32, 8)))
    >>> block(nf.ones((4, 8))).shape
    (4, 8)
    """
    bodies.require_functions("recompute", fn=fn)

    @functools.wraps(fn, updated=())
    def marked(*arguments: Any, **options: Any) -> Any:
        with origin.within(recomputed=origin.context().recomputed or object()):
            return fn(*arguments, **options)

    return marked


def region_of(node: Node) -> object | None:
    """What stands for the call of a `recompute` function that built `node`, if one did."""
    return node.origin.recomputed
