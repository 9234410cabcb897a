"""The Python names by which a user knows tensors and modules."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from nbflow.ir import origin
from nbflow.ir.graph import Value
from nbflow.nn.module import Module

T = TypeVar("T")

_LONGEST = 2000
"""A longer list holds data rather than parts of a model, and is not searched."""


def bound(namespace: Mapping[str, Any], kind: type[T]) -> list[tuple[T, str]]:
    """Each object of this kind with its first name. One in a list or dict is `layers[0]`.

    Objects are told apart by identity, since a module that is a dataclass has no hash.
    """
    named = [(name, x) for name, x in list(namespace.items()) if not name.startswith("_")]
    found: dict[int, tuple[T, str]] = {}
    for _ in range(3):
        for name, x in named:
            if issubclass(type(x), kind):
                found.setdefault(id(x), (x, name))
        named = [member for name, x in named if name != "Out" for member in _members(name, x)]
    return list(found.values())


def user_namespace() -> dict[str, Any]:
    """The names known to the user's code that is running, and then to the notebook or script."""
    frame = origin.user_frame()
    namespace: dict[str, Any] = {}
    for scope in (frame.f_locals, frame.f_globals, vars(sys.modules["__main__"])):
        namespace |= {name: x for name, x in list(scope.items()) if name not in namespace}
    return namespace


def _members(name: str, container: Any) -> Iterator[tuple[str, Any]]:
    if type(container) in (list, tuple, dict) and len(container) <= _LONGEST:
        for key, member in container.items() if type(container) is dict else enumerate(container):
            if isinstance(key, str | int) and not isinstance(member, str | int | float):
                yield f"{name}[{key!r}]", member


class Names:
    """The Python names of the tensors and modules that the user has at this moment."""

    def __init__(self) -> None:
        namespace = user_namespace()
        self._values = dict(bound(namespace, Value))
        self._modules = {
            (type(module).__name__, frozenset(module.variables().values())): name
            for module, name in bound(namespace, Module)
        }

    def of(self, value: Value) -> str:
        """The label of `value`, or else a Python name for it, or else nothing."""
        return value.label or self._values.get(value, "")

    def of_module(self, kind: str, variables: set[Value]) -> str:
        """The name of the one module of class `kind` that owns `variables`, or else nothing."""
        names = [n for (k, owned), n in self._modules.items() if k == kind and variables <= owned]
        return names[0] if len(names) == 1 else ""
