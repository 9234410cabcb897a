"""What a `%%nbflow` cell shows: the values asked for, its last expression, and its graph."""

from __future__ import annotations

import difflib
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbflow.ir.errors import FeedError, GraphError, NbflowError
from nbflow.ir.graph import Value
from nbflow.ir.messages import explain, name_of
from nbflow.ir.traversal import ordered
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import default_session
from nbflow.support import trees
from nbflow.viz.graph.drawing import draw
from nbflow.viz.graph.outline.names import bound
from nbflow.viz.graph.overlays.probing import could_be_loss, examples, with_examples
from nbflow.viz.graph.picture import Picture

_FEED_FORMS = "Write --feed {x: data, y: labels}, with each placeholder before its array."


def cell_output(
    flags: Namespace, bindings: Mapping[str, Any], result: Any, shell: InteractiveShell
) -> Callable[[], None]:
    """Do all that can fail, and return the function that shows the outcome."""
    try:
        return _output(flags, bindings, result, shell)
    except (UsageError, NbflowError) as error:
        if flags.feed or flags.run or flags.grads:  # no traceback leads to the line of the flags
            headline, *rest = str(error).split("\n")
            if isinstance(error, FeedError) and not flags.feed:
                rest.append("Here the feeds go on the cell's first line, after --feed.")
            error.args = ("\n".join([headline, flags.place, *rest]),)
        raise


def _output(
    flags: Namespace, bindings: Mapping[str, Any], result: Any, shell: InteractiveShell
) -> Callable[[], None]:
    fetches = {name: _fetch(name, shell) for name in flags.run}
    updates = {k: v for x in bindings.values() if _is_updates(x) for k, v in x.items()}
    others = {name: x for name, x in bindings.items() if not _is_updates(x)}
    asked = [*trees.flatten(fetches)[0], *[result] * isinstance(result, Tensor)]
    built = [tensor for tensor, _ in bound(others, Value)]
    tensors = [*asked, *_final(built, [*asked, *updates.values()])]
    feeds = _feeds(flags.feed, tensors, shell) if flags.feed else None
    values = {}
    if fetches:
        values = default_session().run(fetches, with_examples(tensors, feeds))
    silent = result is None or (isinstance(result, Tensor) and not examples([result]))
    shown = [] if silent else [result]
    if flags.grads:
        tensors = _with_loss(tensors, flags, shell)
    if not flags.no_draw and not isinstance(result, Picture) and (tensors or updates):
        feeds = {} if fetches and feeds is None else feeds
        shown.append(draw(tensors, feeds=feeds, grads=flags.grads, updates=updates))

    def show() -> None:
        for name, value in values.items():
            prefix = f"{name} = "
            plain = isinstance(value, np.ndarray) and value.ndim
            print(prefix + (np.array2string(value, prefix=prefix) if plain else str(value)))
        display(*shown)

    return show


def _final(tensors: list[Value], others: list[Value]) -> list[Value]:
    """The tensors that nothing else in the cell builds on, apart from their gradients."""
    used = {
        x
        for node in ordered([*tensors, *others])
        for x in node.inputs
        if node.origin.role == x.node.origin.role
    }
    return [tensor for tensor in tensors if tensor not in used]


def _is_updates(x: Any) -> bool:
    """Whether `x` is a dict of variables' next values, and not one of their gradients."""
    return (
        isinstance(x, dict)
        and len(x) > 0
        and all(
            isinstance(old, Variable)
            and isinstance(new, Tensor)
            and new.node.origin.role != "gradient"
            for old, new in x.items()
        )
    )


def _with_loss(tensors: list[Value], flags: Namespace, shell: InteractiveShell) -> list[Value]:
    """The tensors to draw with `--grads`, which needs one scalar, and values for its inputs."""
    named = shell.user_ns.get(flags.loss)
    if isinstance(named, Tensor):
        return [named]
    if flags.loss:  # it may be the cell's name, but not if it looks like a slip for a scalar's
        scalars = [name for x, name in bound(shell.user_ns, Tensor) if could_be_loss(x)]
        near = difflib.get_close_matches(flags.loss, scalars, 1, cutoff=0.8)
        if near or flags.loss != flags.name:
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UsageError(f"--grads {flags.loss}: the cell has no tensor of that name.{hint}")
    if not any(map(could_be_loss, tensors)):
        remedy = "Add a line such as loss = nf.mean(...) to the cell, or leave out --grads."
        rule = "--grads shows the gradients of a scalar" + " that the cell builds" * (not tensors)
        raise GraphError(explain(rule, tensors[:3], remedy))
    return tensors


def _evaluate(flag: str, text: str, shell: InteractiveShell) -> Any:
    try:
        return shell.ev(text)
    except Exception as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        remedy = f"\n{_FEED_FORMS}" * (flag == "--feed" and not isinstance(error, NameError))
        raise UsageError(f"{flag} {text}: {type(error).__name__}: {cause}{remedy}") from None


def _fetch(name: str, shell: InteractiveShell) -> Any:
    found = _evaluate("--run", name, shell)
    if not all(isinstance(leaf, Tensor) for leaf in trees.flatten(found)[0]):
        raise UsageError(f"--run takes tensors, but {name} is a {type(found).__name__}.")
    return found


def _feeds(text: str, tensors: list[Value], shell: InteractiveShell) -> dict[Any, Any]:
    """The value of `--feed`: a dict, pairs such as `x=data`, or an array for the only input."""
    if re.match(r"\w+\s*=(?!=)", text):
        text = "dict(" + re.sub(r"(?<=[^,\s(])\s+(?=\w+\s*=(?!=))", ", ", text) + ")"
    feeds = _evaluate("--feed", f"{{{text}}}" if re.match(r"\w+\s*:", text) else text, shell)
    if isinstance(feeds, str):
        feeds = _evaluate("--feed", feeds, shell)
    inputs = [node.outputs[0] for node in ordered(tensors) if node.op is placeholder_op]
    if isinstance(feeds, np.ndarray) and len(inputs) == 1:
        return {inputs[0]: feeds}
    if not isinstance(feeds, Mapping):
        example = ", ".join(f"{name_of(x)}: ..." for x in inputs[:4]) or "x: data"
        raise UsageError(
            f"--feed takes a dict such as {{{example}}}, but {text} is a {type(feeds).__name__}."
        )
    keys = [_evaluate("--feed", key, shell) if isinstance(key, str) else key for key in feeds]
    for given, key in zip(feeds, keys, strict=True):
        if not isinstance(key, Tensor):
            raise UsageError(
                f"The keys of --feed are placeholders, but {given!r} is a {type(key).__name__}.\n"
                + _FEED_FORMS
            )
    return dict(zip(keys, feeds.values(), strict=True))
