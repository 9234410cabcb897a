"""`Module`, the base class of layers and models, and `Sequential`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from nbflow.ir import origin
from nbflow.nn.summary import describe
from nbflow.ops.core.tensor import Variable


class Module:
    """A layer or a model: keep variables and modules as attributes, and define `__call__`.

    Each call is a scope, named after the attribute that holds the module. The outermost module
    that is called names its variables by their paths.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            cls.__call__ = _scoped(vars(cls)["__call__"])  # type: ignore[method-assign]

    def __call__(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has to define __call__.")

    def variables(self) -> dict[str, Variable]:
        """Every variable once, by its attribute path, such as `layers.0.weight`."""
        paths: dict[Variable, str] = {}
        for path, part in _walk(self, (), set()):
            if isinstance(part, Variable):
                paths.setdefault(part, ".".join(path))
        return {path: variable for variable, path in paths.items()}

    def __repr__(self) -> str:
        return "\n".join(describe(self, Module))


def by_path(variables: Iterable[Variable]) -> dict[str, Variable]:
    """Variables under names that are unique, and the same whenever the same code builds them."""
    seen = Counter[str]()
    named = {}
    for variable in sorted(set(variables), key=lambda variable: variable.node.serial):
        seen[variable.name] += 1
        repeat = seen[variable.name]
        named[variable.name if repeat == 1 else f"{variable.name}#{repeat}"] = variable
    return named


_callers: ContextVar[tuple[Module, ...]] = ContextVar("callers", default=())


def _scoped(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def scoped_call(module: Module, *args: Any, **options: Any) -> Any:
        callers = _callers.get()
        if callers and callers[-1] is module:  # through super()
            return call(module, *args, **options)
        kind = name = type(module).__name__
        if callers:
            paths = (path for path, part in _walk(callers[-1], (), set()) if part is module)
            name = ".".join(next(paths, [kind]))
        else:
            for path, variable in module.variables().items():
                variable.label = max(path, variable.label or "", key=lambda n: n.count("."))
        token = _callers.set((*callers, module))
        try:
            with origin.within(scope=(*origin.context().scope, origin.Scope(name, kind))):
                return call(module, *args, **options)
        finally:
            _callers.reset(token)

    return scoped_call


def _walk(
    part: Any, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Module | Variable]]:
    if isinstance(part, Module | Variable):
        yield path, part
    if isinstance(part, Module | Mapping | list | tuple) and id(part) not in seen:
        seen.add(id(part))
        named = vars(part) if isinstance(part, Module) else part
        for name, child in named.items() if isinstance(named, Mapping) else enumerate(named):
            yield from _walk(child, (*path, str(name)), seen)


class Sequential(Module):
    """Applies modules and functions one after the other."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.layers = list(layers)

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
