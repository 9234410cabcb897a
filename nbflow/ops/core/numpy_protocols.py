"""NumPy's functions on tensors: `np.tanh(t)` builds the op of that name.

NumPy hands such a call to `Tensor.__array_ufunc__` or `Tensor.__array_function__`, which pass the
package of ops on to here. An op that is added there needs no entry.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from nbflow.ir.habits import misfit

_OP_NAMES = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "expit": "sigmoid",
    "fabs": "abs",
    "gammaln": "lgamma",
    "psi": "digamma",
    "rint": "round",
}
"""NumPy's and SciPy's names that differ from nbflow's."""

_ONLY_NUMPYS = ("dtype", "out", "order", "ord", "kind", "decimals", "full_matrices")
"""Parameters that no op has in the same place, so that they cannot be passed by position."""

_NO_EFFECT = ("optimize", "kind", "stable")
"""The compiler orders products, and sorting is always stable."""


def call_ufunc(
    ops: ModuleType, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """An element-wise function of NumPy, or an operator with an array on its left, as an op."""
    name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
    op = _op_named(ops, name)
    if op is None:
        raise misfit(
            f"nbflow has no op for np.{name}",
            "Write it with other ops, wrap it in nf.numpy_op, or fetch the numbers with nf.run.",
        )
    if "out" in options:
        raise misfit("An array cannot hold a tensor", "Write a = a + x, not a += x or out=a.")
    if options:
        raise misfit(f"np.{name} of a tensor takes no {next(iter(options))}=")
    return op(*inputs)


def call_function(
    ops: ModuleType, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Any other function of NumPy as an op. Without one, NumPy goes on: `np.shape(t)` works."""
    name, op = function.__name__, None
    if function.__module__ == "numpy" or function is np.linalg.norm:
        op = _op_named(ops, name)
    elif function.__module__ == "numpy.linalg":
        op = _op_named(getattr(ops, "linalg", None), name)
    if function in (np.array_equal, np.array_equiv):  # they take any error for "not equal"
        raise misfit(
            f"np.{name} needs numbers, and a tensor has none until it is run",
            "Fetch them with nf.run, or write nf.all(a == b).",
        )
    if op is None:
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)
    parameters = _parameters(function)
    shared = len(list(itertools.takewhile(lambda p: p not in _ONLY_NUMPYS, parameters)))
    if parameters and "operands" not in parameters:
        options = dict(zip(list(parameters)[shared:], args[shared:], strict=False)) | options
        args = args[:shared]
    if name == "svd" and options.pop("full_matrices", True):
        raise misfit("nbflow has only the reduced svd", "Pass full_matrices=False.")
    given = {
        key: value
        for key, value in options.items()
        if key not in _NO_EFFECT and not (key in _ONLY_NUMPYS and _is_default(key, value))
    }
    return op(*args, **given)


def _op_named(ops: ModuleType | None, name: str) -> Callable[..., Any] | None:
    name = _OP_NAMES.get(name, name)
    return getattr(ops, name) if name in getattr(ops, "__all__", ()) else None


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # written in C, before NumPy 2.4
        return []


def _is_default(key: str, value: Any) -> bool:
    return value is None or (key, value) in (("order", "C"), ("decimals", 0))
