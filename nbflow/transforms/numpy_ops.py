"""`numpy_op`: an op that its author writes in NumPy. It runs in Python on every back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError, GraphError, ShapeError
from nbflow.ir.graph import Kind
from nbflow.ir.types import Array, DType, Type, as_dtype, default_float
from nbflow.ops.core.record import TensorOp, UserOp
from nbflow.ops.core.sources import checked_shape
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import bodies
from nbflow.transforms.gradients import or_zeros


def numpy_op(
    name: str,
    forward: Callable[..., Any],
    *,
    infer: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    dtype: Any = None,
) -> Callable[..., Tensor]:
    """A function of tensors that calls `forward(*xs)` on NumPy arrays when the graph runs.

    `infer(*shapes)` gives the shape of the result; by default it is that of the first operand.
    `vjp(g, y, *xs)`, also in NumPy, returns the gradient of each operand, or `None` for one.
    The result has the type `dtype`, or else that of the first float operand, or else the default.

    >>> cube = nf.numpy_op("cube", lambda x: x**3, vjp=lambda g, y, x: g * 3 * x**2)
    >>> x = nf.constant(2.0)
    >>> float(nf.run(nf.grad(cube(x), x)))
    12.0
    """
    optional = {key: fn for key, fn in {"infer": infer, "vjp": vjp}.items() if fn is not None}
    bodies.require_functions("numpy_op", forward=forward, **optional)

    def pull_back(g: Tensor, y: Tensor, *xs: Tensor, where: origin.Origin, **attrs: Any) -> Any:
        if vjp is None:
            raise GraphError(
                f"{name} has no gradient.\n  {where}\nGive numpy_op a vjp, or put the result "
                "through nf.stop_gradient."
            )
        return backward.outputs(g, y, *xs, where=where)

    def compute(*xs: Array, shape: tuple[int, ...], dtype: DType, where: origin.Origin) -> Array:
        call = _Call(name, where, "Make forward and infer agree on the shape.")
        return call.checked(call.run(forward, xs), shape, dtype, "its result")

    def compute_gradients(g: Array, y: Array, *xs: Array, where: origin.Origin) -> list[Array]:
        assert vjp
        call = _Call(f"The vjp of {name}", where, "A gradient has the shape of its operand.")
        return call.gradients(call.run(vjp, (g, y, *xs)), xs)

    def compute_tangent(*arrays: Array, where: origin.Origin) -> list[Array]:
        """The Jacobian times the tangents, a row at a time: the vjp is all that there is."""
        count = len(arrays) // 2
        tangents, (y, *xs) = arrays[:count], arrays[count:]
        result, unit = np.empty_like(y), np.zeros_like(y)
        for at in np.ndindex(y.shape):
            unit[at] = 1
            result[at] = sum(map(np.vdot, compute_gradients(unit, y, *xs, where=where), tangents))
            unit[at] = 0
        return [result]

    def transposed(other: Callable[[], TensorOp]) -> Callable[..., Any]:
        """The gradient and the tangent are linear in what comes in, and each other's gradient."""

        def rule(gs: Any, ys: Any, *inputs: Tensor, needed: Any, where: origin.Origin) -> Any:
            linear = 1 if other() is tangent else len(inputs) // 2
            if any(needed[linear:]):
                raise GraphError(
                    f"{name} has no second derivative, because its vjp is in NumPy.\n  {where}\n"
                    "Wrap it in nf.custom_gradient, and write the vjp there with tensors."
                )
            shares = other().outputs(*or_zeros(gs, ys), *inputs[linear:], where=where)
            return [*shares, *[None] * (len(inputs) - linear)]

        return rule

    op = UserOp(str(name), Kind.HOST, _infer, compute, pull_back)
    backward: TensorOp = TensorOp(
        f"{name}_vjp",
        Kind.HOST,
        lambda g, y, *xs, where: [x.type for x in xs],
        compute_gradients,
        transposed(lambda: tangent),
        many=True,
    )
    tangent: TensorOp = TensorOp(
        f"{name}_jvp",
        Kind.HOST,
        lambda *inputs, where: [inputs[len(inputs) // 2].type],
        compute_tangent,
        transposed(lambda: backward),
        many=True,
    )

    def build(*operands: Any) -> Tensor:
        xs = [bodies.beside(x, operands) for x in operands]
        shapes = [x.shape for x in xs]
        shape = checked_shape(infer(*shapes)) if infer else next(iter(shapes), ())
        floats = next((x.dtype for x in xs if x.dtype.kind == "f"), default_float())
        result = floats if dtype is None else as_dtype(dtype)
        return op(*xs, shape=shape, dtype=result, where=origin.current())

    def apply(*operands: Any) -> Tensor:
        result: Tensor = vars(apply)["build"](*operands)
        return result

    # autoreload updates the attributes of the functions that belong to a module, not closures.
    vars(apply)["build"] = build
    apply.__module__ = origin.user_frame().f_globals.get("__name__", __name__)
    apply.__name__, apply.__doc__ = str(name), forward.__doc__
    return apply


def _infer(*xs: Tensor, shape: dims.Shape, dtype: DType, where: origin.Origin) -> Type:
    return Type(checked_shape(shape), dtype)


@dataclass
class _Call:
    """One call of the user's code, with what its errors have to say."""

    who: str
    where: origin.Origin
    remedy: str

    def run(self, function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
        try:
            return function(*map(np.array, arrays))  # copies, which it is free to change or keep
        except Exception as error:
            shapes = ", ".join(str(array.shape) for array in arrays)
            error.add_note(f"{self.who} raised this on arrays of shape {shapes}.\n  {self.where}")
            raise

    def gradients(self, returned: Any, xs: Sequence[Array]) -> list[Array]:
        given = returned if isinstance(returned, tuple | list) else [returned]
        if len(given) != len(xs):
            raise GraphError(
                f"{self.who} has to return one gradient for each of the {len(xs)} operands, but "
                f"it returned {len(given)}.\n  {self.where}\nReturn None where there is none."
            )
        return [
            np.zeros_like(x)
            if x.dtype.kind != "f" or (g is None and returned is not None)
            else self.checked(g, x.shape, x.dtype, f"operand {k}")
            for k, (g, x) in enumerate(zip(given, xs, strict=True))
        ]

    def checked(self, returned: Any, shape: tuple[int, ...], dtype: DType, what: str) -> Array:
        array = np.asarray(returned)
        if array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
            found = "None" if returned is None else f"{array.dtype} values"
            raise DTypeError(
                f"{self.who} has to return {dtype} values for {what}, but it returned {found}.\n"
                f"  {self.where}\nReturn an array of real numbers, of a kind that fits."
            )
        if array.shape != shape:
            raise ShapeError(
                f"{self.who} has to return the shape {shape} for {what}, but it returned "
                f"{array.shape}.\n  {self.where}\n{self.remedy}"
            )
        return array
