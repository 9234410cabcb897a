"""`nf.draw`: from tensors to a `Picture`, stage by stage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbflow.ir.errors import DTypeError, GraphError, NonFiniteError, StaleGraphWarning
from nbflow.ir.graph import Value
from nbflow.ir.messages import warn
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.runtime.step import Feeds
from nbflow.support import trees
from nbflow.support.garbage import collector_paused
from nbflow.viz.graph.outline.arranging import arrange
from nbflow.viz.graph.outline.folding import fold
from nbflow.viz.graph.outline.kernels import PlanOutline
from nbflow.viz.graph.outline.names import Names
from nbflow.viz.graph.outline.outline import Block
from nbflow.viz.graph.outline.reading import read_graph
from nbflow.viz.graph.overlays.annotations import Numbers
from nbflow.viz.graph.overlays.costs import graph_overlay, plan_overlay
from nbflow.viz.graph.overlays.marking import postmortem_picture
from nbflow.viz.graph.overlays.placement import place_items, show_devices
from nbflow.viz.graph.overlays.probing import Probe, checked_feeds, examples, loss_among
from nbflow.viz.graph.picture import Annotation, Picture


def draw(
    *tensors: Any,
    feeds: Feeds | None = None,
    grads: bool = False,
    depth: int | None = None,
    session: Session | None = None,
    updates: Mapping[Variable, Any] | None = None,
    overlay: str | None = None,
    plan: bool = False,
    direction: str | None = None,
) -> Picture:
    """A picture of what `tensors` and `updates` depend on. It changes no variable.

    feeds: run the graph and show its values. Give `{}` if it has no placeholders. By default,
        the placeholders' examples.
    grads: also show the gradient of the scalar among `tensors` at each node.
    depth: how many levels of blocks to open. By default, as many as read well.
    overlay: "time" or "memory", to colour each box by what it costs for `feeds`.
    plan: draw the kernels that the compiler makes for `feeds`, instead of the nodes.
    direction: "right" or "down". By default, short graphs run to the right.

    Given the `NonFiniteError` of a `Trainer`, it draws the loss with the first bad node marked.

    >>> x = nf.placeholder(example=[1.0, 2.0], name="x")
    >>> nf.draw(nf.sum(x * x))
    Graph of sum: 1 feed, 2 ops
    multiply = [1, 4]
    sum = 5
    x = [1, 2]
    """
    _check_options(depth, overlay, direction)
    if len(tensors) == 1 and isinstance(tensors[0], NonFiniteError):
        return postmortem_picture(tensors[0], depth, direction)
    fetches = tensors_in(tensors, "draw")
    written = _checked_updates(updates)
    if plan and grads:
        raise GraphError(
            "A plan has no values, and so no gradients to show. To see the kernels that compute "
            "them, draw nf.grad(loss, ...), or pass updates=."
        )
    if not fetches and not written:
        raise GraphError("draw needs a tensor, as in nf.draw(loss).")
    names = Names()
    with collector_paused():
        outline = read_graph(fetches, written, checked_feeds(feeds), names)
    annotations: list[Annotation] = [show_devices]
    sources = {}
    if feeds is None and not (grads or overlay or plan or examples([*fetches, *written.values()])):
        _warn_if_stale(outline)
    elif plan:
        probe = Probe(fetches, feeds, session, written)
        compiled, times = probe.timed() if overlay == "time" else (probe.plan(), {})
        titles = [names.of(fetch) or fetch.node.op.name for fetch in fetches]
        planned = PlanOutline(compiled, outline, titles)
        outline, sources = planned.root, planned.sources(probe.session)
        annotations += [planned.show_totals, *plan_overlay(overlay, planned, times)]
    else:
        probe = Probe(fetches, feeds, session, written)
        if grads or not overlay:
            loss = loss_among(fetches) if grads else None
            annotations.append(Numbers(outline, probe, loss))
        annotations += graph_overlay(overlay, outline, probe)
    if not plan:
        place_items(outline, session)
    with collector_paused():
        folding = fold(arrange(outline, names), depth)
        return Picture(outline, folding, annotations, direction, sources)


def tensors_in(tree: Any, caller: str) -> list[Value]:
    """The tensors in nested lists, tuples and dicts, each once."""
    leaves, _ = trees.flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            remedy = " Call it on a placeholder, and pass the result." * callable(leaf)
            raise DTypeError(f"{caller} needs tensors, not a {type(leaf).__name__}.{remedy}")
    return list(dict.fromkeys(leaves))


def _checked_updates(updates: Any) -> dict[Variable, Value]:
    if updates is None:
        return {}
    if not isinstance(updates, Mapping) or not all(isinstance(key, Variable) for key in updates):
        raise GraphError("updates maps variables to their next values, as optimizer.updates does.")
    return {old: as_tensor(new, old.dtype) for old, new in updates.items()}


def _check_options(depth: Any, overlay: Any, direction: Any) -> None:
    if depth is not None and not (hasattr(depth, "__index__") and depth >= 0):
        raise GraphError(f"depth is a whole number from 0 up, or None, not {depth!r}.")
    if overlay not in (None, "time", "memory"):
        raise GraphError(f'overlay is "time", "memory" or None, not {overlay!r}.')
    if direction not in (None, "right", "down"):
        raise GraphError(f'direction is "right", "down" or None, not {direction!r}.')


def _warn_if_stale(outline: Block) -> None:
    cells = (item.origin.cell for item in outline.items())
    for name in dict.fromkeys(cell.name for cell in cells if cell and cell.replaced):
        warn(
            f"This draws nodes from an earlier run of the cell {name!r}. Run the cells that build "
            f"on {name!r} again, to use its new nodes.",
            StaleGraphWarning,
        )
