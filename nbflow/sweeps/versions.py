"""Hashes of all that a trial function depends on, to notice when stored trials are out of date."""

from __future__ import annotations

import dataclasses
import dis
import inspect
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
from dask.base import tokenize

from nbflow.ir.graph import Op
from nbflow.sweeps.naming import trial_hash


def code_hash(function: Any) -> str:
    """A hash of a function's own code, without its line numbers and its file."""
    return tokenize(_code_of(function))


def context_hashes(function: Callable[..., Any]) -> dict[str, str]:
    """A hash for each other thing that decides what `function` does, by a name for the user.

    They are the defaults and a partial's arguments, and the outside names that it reads.
    Functions and classes of its own module are followed in turn.
    """
    found: dict[str, Any] = {}
    while isinstance(function, partial):
        positional = {"the partial's arguments": function.args} if function.args else {}
        found = {**positional, **function.keywords, **found}
        function = function.func
    found = {**_defaults(function), **found}
    if not inspect.isfunction(function):  # a method, or an object that can be called
        owner = getattr(function, "__self__", function)
        found |= {"its class": type(owner), "its attributes": getattr(owner, "__dict__", {})}
    module, hashes = getattr(function, "__module__", None), {}
    pending = [*found.items(), *_outside(function)]
    for name, value in pending:
        if name not in hashes:
            parts = list(_functions(value, module))
            pending += [pair for part in parts for pair in _outside(part)]
            own = [(code_hash(part), _plain(_defaults(part))) for part in parts]
            hashes[name] = trial_hash({"value": own or _plain(value)}, ())
    return hashes


def _code_of(function: Any) -> Any:
    code = getattr(getattr(function, "func", function), "__code__", function)
    if not inspect.iscode(code):
        return type(code).__name__
    constants = [_code_of(c) if inspect.iscode(c) else _in_order(c) for c in code.co_consts]
    return code.co_code, code.co_names, constants


def _in_order(constant: Any) -> Any:
    """A constant, sorted if it is a set of strings, whose order differs in each process."""
    varies = isinstance(constant, frozenset) and any(isinstance(x, str) for x in constant)
    return sorted(map(repr, constant)) if varies else constant


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _functions(value: Any, module: str | None) -> Iterator[Any]:
    """`value` if it is a function of `module`, or its methods if it is a class of that module."""
    if getattr(value, "__module__", None) == module:
        for part in vars(value).values() if inspect.isclass(value) else [value]:
            if callable(part) and inspect.isfunction(part := inspect.unwrap(part)):
                yield part


def _outside(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals and the variables of enclosing functions that `function` reads."""
    if inspect.isfunction(function):
        names = (name for name in _globals(function.__code__) if name in function.__globals__)
        yield from ((name, function.__globals__[name]) for name in names)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents


def _globals(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _globals(constant)


def _plain(value: Any, depth: int = 4) -> Any:
    """The settings and data in `value`. Other objects count by type, as a hash of them may vary."""
    if isinstance(value, str | int | float | np.generic | Op | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__qualname__
    if depth and isinstance(value, Mapping):
        return [(_plain(key, 0), _plain(part, depth - 1)) for key, part in value.items()]
    if depth and isinstance(value, list | tuple):
        return [_plain(part, depth - 1) for part in value]
    if depth and isinstance(value, partial):
        return _plain([value.func, value.args, value.keywords], depth - 1)
    if depth and (
        dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace)
    ):
        return _plain(getattr(value, "__dict__", {}), depth - 1)
    return type(value).__name__
