"""What a `%%nbflow` cell shows: the values asked for, its last expression, and its graph."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbflow.ir.graph import Value
from nbflow.ir.traversal import ordered
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import default_session
from nbflow.support import trees
from nbflow.viz.graph.drawing import draw
from nbflow.viz.graph.outline.names import bound
from nbflow.viz.graph.picture import Picture


def cell_output(
    flags: Namespace, bindings: Mapping[str, Any], result: Any, shell: InteractiveShell
) -> Callable[[], None]:
    """Do all that can fail, and return the function that shows the outcome."""
    feeds = _feeds(flags.feed, shell) if flags.feed else None
    fetches = {name: _fetch(name, shell) for name in flags.run}
    values = default_session().run(fetches, feeds) if fetches else {}
    shown = [] if result is None or isinstance(result, Tensor) else [result]
    if not flags.no_draw and not isinstance(result, Picture):
        updates = {k: v for x in bindings.values() if _is_updates(x) for k, v in x.items()}
        others = {name: x for name, x in bindings.items() if not _is_updates(x)}
        asked = [*trees.flatten(fetches)[0], *[result] * isinstance(result, Tensor)]
        tensors = [*asked, *_final(list(bound(others, Value)), [*asked, *updates.values()])]
        if tensors or updates:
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


def _evaluate(flag: str, text: str, shell: InteractiveShell) -> Any:
    try:
        return shell.ev(text)
    except (NameError, SyntaxError, AttributeError, LookupError) as error:
        raise UsageError(f"{flag} {text}: {type(error).__name__}: {error}") from None


def _fetch(name: str, shell: InteractiveShell) -> Any:
    found = _evaluate("--run", name, shell)
    if not all(isinstance(leaf, Tensor) for leaf in trees.flatten(found)[0]):
        raise UsageError(f"--run takes tensors, but {name} is a {type(found).__name__}.")
    return found


def _feeds(text: str, shell: InteractiveShell) -> dict[Any, Any]:
    """The value of `--feed`. The dict may be in quotes, and so may the names in it."""
    feeds = _evaluate("--feed", text, shell)
    if isinstance(feeds, str):
        feeds = _evaluate("--feed", feeds, shell)
    if not isinstance(feeds, Mapping):
        raise UsageError(
            f"--feed takes a dict such as {{x: data}}, but {text} is a {type(feeds).__name__}."
        )
    return {
        _evaluate("--feed", key, shell) if isinstance(key, str) else key: data
        for key, data in feeds.items()
    }
