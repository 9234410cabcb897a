"""A module as text: the tree of its parts, with shapes and parameter counts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbflow.ir import dims
from nbflow.ir.messages import counted
from nbflow.ops.core.tensor import Variable


def describe(module: Any, kind: type[Any], outer: tuple[Any, ...] = ()) -> list[str]:
    """The lines of a module's repr. `kind` is `Module`. Equal neighbours share their lines."""
    attributes = module._attributes()
    parts = list(_parts(attributes, ""))
    own = [f"{path} {dims.show(x.shape)}" for path, x in parts if isinstance(x, Variable)]
    own += [f"{name}={x!r}" for name, x in attributes.items() if _is_setting(name, x)]
    count = sum(math.prod(v.sizes) for v in module.variables().values() if v.trainable)
    frozen = sum(math.prod(v.sizes) for v in module.variables().values() if _is_frozen_weight(v))
    size = f"  {counted(count + frozen, 'parameter')}" if count or frozen else ""
    size += f", {count:,} trainable" if count and frozen else ", frozen" if frozen else ""
    lines = [f"{type(module).__name__}({', '.join(own)}){size}"]
    inside = (*outer, module)
    described = [
        (path, describe(x, kind, inside) if isinstance(x, kind) else [_name(x)])
        for path, x in parts
        if not isinstance(x, Variable) and x not in inside
    ]
    for _, group in itertools.groupby(described, lambda p: (p[0].rstrip("0123456789"), p[1])):
        (path, (first, *rest)), *others = group
        repeat = f" to {others[-1][0]}, each" if others else ""
        lines += [f"  {line}" for line in (f"{path}{repeat}: {first}", *rest)]
    return lines


def members(holder: Any) -> Iterable[tuple[Any, Any]]:
    """The (name, member) pairs of a dict, a list or a tuple. A slice of layers has `numbers`."""
    if isinstance(holder, Mapping):
        return holder.items()
    numbers = getattr(holder, "numbers", ()) if isinstance(holder, list) else ()
    return zip(
        itertools.chain(numbers, itertools.count(max(numbers, default=-1) + 1)),
        holder,
        strict=False,
    )


def _is_frozen_weight(variable: Variable) -> bool:
    return bool(variable.frozen and variable.node.attrs["trainable"])


def _is_setting(name: str, x: Any) -> bool:
    values = x if isinstance(x, tuple) else [x]
    return not name.startswith("_") and all(isinstance(m, int | float | str) for m in values)


def _name(function: Any) -> str:
    """The name of a function or an op. A repr would not do: it may hold an address."""
    return str(getattr(function, "__name__", getattr(function, "name", type(function).__name__)))


def _parts(holder: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, x in members(holder):
        if isinstance(x, Mapping | list | tuple):
            yield from _parts(x, f"{prefix}{name}.")
        elif isinstance(x, Variable) or callable(x):
            yield f"{prefix}{name}", x
