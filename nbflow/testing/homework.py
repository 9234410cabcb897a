"""Checks for the test cells of an assignment.

A check says what it saw and what that usually means, and never shows a formula or code. It raises
`CheckError`, or prints one line. It returns nothing and leaves stderr alone, because nbgrader takes
a test cell's result for partial credit, and text on stderr for a failure.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir.errors import GradientError, GraphError, NbflowError
from nbflow.ir.graph import Node
from nbflow.ir.traversal import everywhere, ordered
from nbflow.ir.types import Array
from nbflow.ops.core.record import UserOp
from nbflow.ops.core.sources import literal_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session, default_session
from nbflow.support import trees
from nbflow.testing.gradient_check import check_gradients
from nbflow.transforms import bodies, grad
from nbflow.transforms.inspection import inspect

__all__ = [
    "CheckError",
    "check_activations",
    "check_backward",
    "check_causal",
    "check_gradient_flow",
    "check_ops",
    "check_score",
    "check_values",
]

Feeds = Mapping[Tensor, Any]


class CheckError(NbflowError, AssertionError):
    """An answer failed a check."""


def check_values(
    fn: Callable[..., Any], expected: Any, *arrays: Any, tolerance: float = 1e-4, hint: str = ""
) -> None:
    """Check that `fn`, given a tensor for each array, returns `expected`.

    `expected` is an array, or a function that is called like `fn`. `tolerance` is relative, and
    absolute for elements below 1. `hint` is added to a failure, as in every check.

    >>> check_values(lambda x: nf.maximum(x, 0), nf.relu, [-1.0, 2.0])
    Passed: the values are right.
    """
    found = _initially(_result(fn, arrays))
    wanted = _initially(_result(expected, arrays)) if callable(expected) else np.asarray(expected)
    if found.shape != wanted.shape:
        raise _failure(f"The result has the shape {found.shape}, and needs {wanted.shape}.", hint)
    found, wanted = found.astype(float), wanted.astype(float)
    wrong = ~np.isclose(found, wanted, rtol=tolerance, atol=tolerance)
    if wrong.any():
        raise _failure(_mismatch(found, wanted, wrong, tolerance), hint)
    print("Passed: the values are right.")


def _mismatch(found: Array, wanted: Array, wrong: Array, tolerance: float) -> str:
    """Where two arrays differ, and the pattern of the difference if it has one."""

    def same(a: Array, b: Array) -> bool:
        return np.allclose(a, b, rtol=tolerance, atol=tolerance)

    first = np.argwhere(wrong)[0].tolist() if wrong.ndim else []
    where = f"{wrong.sum()} of {wrong.size} elements are wrong, first {first}."
    where = where if wrong.size > 1 else "The value is wrong."
    if not np.isfinite(found[wrong]).all():
        return f"{where} There is NaN or infinity: something overflows, or is divided by zero."
    if not np.isfinite(wanted).all() or not wanted.any():
        return where
    factor = (found * wanted).sum() / (wanted * wanted).sum()
    if same(-found, wanted):
        return f"{where} The sign is reversed."
    if wrong.sum() > 1 and same(np.sort(found, None), np.sort(wanted, None)):
        return f"{where} The numbers are right, but they are in the wrong places."
    if wrong.sum() > 1 and factor > 0 and same(found / factor, wanted):
        return f"{where} All are too {'large' if factor > 1 else 'small'} by the same factor."
    return f"{where} It is too {'high' if found[wrong][0] > wanted[wrong][0] else 'low'}."


def check_ops(
    tensors: Any, *, uses: Iterable[str] = (), avoids: Iterable[str] = (), hint: str = ""
) -> None:
    """Check which ops built `tensors`, by the names in `nf.inspect(tensors).ops`.

    A student's own op may have the name of one that it `avoids`.

    >>> check_ops(1 / (1 + nf.exp(-nf.placeholder((3,)))), uses=["exp"], avoids=["sigmoid"])
    Passed: the graph has the ops that it should.
    """
    uses, avoids = ([names] if isinstance(names, str) else list(names) for names in (uses, avoids))
    if unknown := [name for name in avoids if name not in ops.__all__]:
        raise GraphError(f"No op is called {unknown[0]!r}, so no answer could fail to avoid it.")
    called = inspect(_answered(tensors)).ops
    own = Counter(node.op.name for node in _nodes(tensors) if isinstance(node.op, UserOp))
    if banned := [name for name in avoids if called[name] > own[name]]:
        raise _failure(f"The graph uses {', '.join(banned)}, which this question rules out.", hint)
    if missing := [name for name in uses if not called[name]]:
        raise _failure(f"The graph has no {', '.join(missing)}. nf.draw shows what it has.", hint)
    print("Passed: the graph has the ops that it should.")


def check_backward(fn: Callable[..., Any], *arrays: Any, hint: str = "") -> None:
    """Check that `fn` has a gradient written by hand, and that finite differences agree with it.

    >>> check_backward(nf.custom_gradient(lambda x: (x * x, lambda g: 2 * g * x)), [1.0, 3.0])
    Passed: the gradient agrees with finite differences.
    """
    nodes = _nodes(_result(fn, arrays))
    if not any(isinstance(node.op, UserOp) for node in nodes):
        raise _failure("The op has no gradient of its own: keep @nf.custom_gradient on it.", hint)
    derived = [node for node in nodes if node.origin.role == "gradient"]
    if any(x.node.op is not literal_op for node in derived for x in node.inputs):  # not just zeros
        raise _failure("The backward pass calls nf.grad. Work the gradient out yourself.", hint)
    try:
        check_gradients(fn, *arrays)
    except GradientError as error:
        raise _failure(str(error).partition("\n")[0], hint) from None
    print("Passed: the gradient agrees with finite differences.")


def check_causal(fn: Callable[..., Any], array: Any, *, axis: int = 1, hint: str = "") -> None:
    """Check that each position of `fn(array)` depends on the earlier ones, and on no later one.

    The positions lie along `axis`, in both. Each is changed in turn, so an answer cannot hide a
    leak behind `stop_gradient`.

    >>> check_causal(lambda x: nf.cumsum(x, axis=1), np.ones((2, 4)))
    Passed: each position sees its past, and not its future.
    """
    array, random = np.asarray(array, float), np.random.default_rng(0)
    x = ops.placeholder(array.shape)
    with Session("reference") as session:
        step = session.compile(_answered(fn(x)))
        before = np.moveaxis(step({x: array}), axis, 0)
        if not np.isfinite(before).all():
            raise _failure("The result has NaN or infinity. May every position see one?", hint)
        for source in range(array.shape[axis]):
            changed = array.copy()
            np.moveaxis(changed, axis, 0)[source] += random.normal(size=array.take(0, axis).shape)
            after = np.moveaxis(step({x: changed}), axis, 0)
            for target, (old, new) in enumerate(zip(before, after, strict=True)):
                sees = not np.allclose(old, new, rtol=1e-6, atol=1e-6)
                if sees != (source <= target):
                    verb = "changes with the later" if sees else "does not change with the"
                    raise _failure(f"Output {target} {verb} input {source}.", hint)
    print("Passed: each position sees its past, and not its future.")


def check_activations(
    tensor: Tensor, feeds: Feeds, *, low: float = 0.3, high: float = 3.0, hint: str = ""
) -> None:
    """Check that, at the initial weights, every module's output has a spread from `low` to `high`.

    The spread is the standard deviation of all elements.

    >>> x = nf.placeholder(("batch", 8))
    >>> check_activations(nn.LayerNorm(8)(x), {x: np.eye(8)})
    Passed: the signal keeps its size in every layer.
    """
    outputs = inspect(_answered(tensor)).outputs
    layers = {name: y for name, y in outputs.items() if isinstance(y, Tensor)}
    if not layers:
        raise _failure("The graph calls no module, so it has no layers to measure.", hint)
    values = _initially(layers, feeds)
    # In the order of computing. Of two modules with one result, the inner is listed later.
    for name in sorted(layers, key=lambda name: layers[name].node.serial, reverse=True)[::-1]:
        if not low <= (spread := values[name].std()) <= high:
            raise _failure(
                f"The signal {'fades' if spread < low else 'blows up'}: after {name} its standard "
                f"deviation is {spread:.2g}, and should be from {low:g} to {high:g}.",
                hint,
            )
    print("Passed: the signal keeps its size in every layer.")


def check_gradient_flow(
    loss: Tensor, model: Any, feeds: Feeds, *, ratio: float = 1e4, hint: str = ""
) -> None:
    """Check that, at the initial weights, the gradient of `loss` reaches all of a module's weights.

    No norm may be `ratio` times below the largest.

    >>> x, layer = nf.placeholder((2, 3)), nn.Dense(3, 1)
    >>> check_gradient_flow(nf.sum(layer(x)), layer, {x: np.ones((2, 3))})
    Passed: the gradient reaches every weight.
    """
    weights: dict[str, Variable] = {k: w for k, w in model.variables().items() if w.trainable}
    if not weights:
        raise _failure("The model has no weights to train.", hint)
    used = set(inspect(_answered(loss)).variables)
    if unused := [name for name, w in weights.items() if w not in used]:
        raise _failure(f"No path leads from {', '.join(unused)} to the loss.", hint)
    gradients = _initially(grad(loss, weights), feeds)
    norms = {name: float(np.linalg.norm(g)) for name, g in gradients.items()}
    if broken := [name for name, norm in norms.items() if not np.isfinite(norm)]:
        raise _failure(f"The gradient of {broken[-1]} has NaN or infinity.", hint)
    largest = max(norms.values())
    if starved := [name for name, norm in norms.items() if norm <= largest / ratio]:
        raise _failure(
            f"The gradient dies before it reaches {starved[-1]}: its norm is "
            f"{norms[starved[-1]]:.2g} there, and the largest is {largest:.2g}.",
            hint,
        )
    print("Passed: the gradient reaches every weight.")


def check_score(score: Tensor, feeds: Feeds, *, at_least: float, hint: str = "") -> None:
    """Check the mean of a metric, such as an accuracy, at the default session's trained weights.

    >>> x = nf.placeholder(("batch", 2))
    >>> check_score(nf.accuracy(x, np.array([0, 1])), {x: np.eye(2)}, at_least=0.9)
    Passed: the score is at least 0.9.
    """
    reached = float(np.mean(default_session().run(_answered(score), feeds)))
    if not reached >= at_least:
        raise _failure(f"The score is {reached:.3g}, and has to reach {at_least:g}.", hint)
    print(f"Passed: the score is at least {at_least:g}.")


def _answered(result: Any) -> Any:
    if not any(isinstance(leaf, Tensor) for leaf in trees.flatten(result)[0]):
        raise CheckError(f"The answer is {type(result).__name__}, not a tensor. Is it returned?")
    return result


def _nodes(tensors: Any) -> list[Node]:
    """All the nodes behind `tensors`, with those inside custom ops and loops."""
    return list(everywhere(ordered(bodies.tensors_in("A check", tensors)[0])))


def _result(fn: Callable[..., Any], arrays: Iterable[Any]) -> Tensor:
    result = fn(*map(ops.constant, arrays))
    if isinstance(result, np.ndarray | np.number | int | float):
        return ops.constant(result)
    if not isinstance(_answered(result), Tensor):
        raise CheckError(f"The answer is a {type(result).__name__}, and has to be one tensor.")
    return result


def _initially(fetches: Any, feeds: Feeds | None = None) -> Any:
    """Values at the initial weights. Nothing is compiled, and the student's session is left be."""
    with Session("reference") as session:
        return session.run(fetches, feeds)


def _failure(observation: str, hint: str) -> CheckError:
    return CheckError(f"{observation}\nHint: {hint}" if hint else observation)
