"""`Tensor` and `Variable`: values with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of
from nbflow.ir.types import Array

_Binary = Callable[["Tensor", Any], "Tensor"]


def _operator(name: str) -> tuple[_Binary, _Binary]:
    """An operator and its reflection."""
    return _method(name), lambda a, b: getattr(ops, name)(b, a)


def _method(name: str) -> Callable[..., Tensor]:
    """The op is looked up late, because ops are made of tensors."""

    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        result: Tensor = getattr(ops, name)(self, *args, **options)
        return result

    method.__doc__ = f"The same as `nf.{name}(self, ...)`."
    return method


class Tensor(Value):
    """A value in a graph. It has a shape and a type; it has numbers only when a session runs it."""

    __slots__ = ()
    __array_ufunc__ = None  # makes `array * tensor` call our operator

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("power")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")
    __neg__ = _method("negative")
    __abs__ = _method("abs")
    __invert__ = _method("invert")

    astype = _method("cast")
    broadcast_to = _method("broadcast_to")
    squeeze = _method("squeeze")
    sum = _method("sum")
    mean = _method("mean")
    max = _method("max")
    min = _method("min")
    prod = _method("prod")
    var = _method("var")
    std = _method("std")
    argmax = _method("argmax")

    @property
    def name(self) -> str:
        """The scopes, and then the label or else the op: `encoder/weight`."""
        return "/".join([*self.node.origin.scope, self.label or self.node.op.name])

    @property
    def size(self) -> dims.Dim:
        """The number of elements."""
        return dims.count(self.shape)

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The tensor with its axes reversed."""
        return ops.transpose(self)

    def reshape(self, *shape: Any) -> Tensor:
        """The same as `nf.reshape(self, shape)`."""
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """The same as `nf.transpose(self, axes)`."""
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, index: Any) -> Tensor:
        from nbflow.ops.shapes.indexing import getitem

        with origin.inheriting(origin.of_call("index")):
            return getitem(self, index)

    def __setitem__(self, index: Any, values: Any) -> NoReturn:
        raise DTypeError(
            f"{name_of(self)} cannot be changed in place. nf.scatter(x, index, values) gives a "
            "changed copy, and session.assign sets a variable."
        )

    def __pos__(self) -> Tensor:
        return self

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise DTypeError(f"Python cannot loop over {name_of(self)}: it is a scalar.")
        return (self[row] for row in range(self.shape[0]))

    __hash__ = Value.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | list | np.ndarray | np.generic):
            raise DTypeError(
                f"== and != ask whether {name_of(self)} is the very same tensor as another. To "
                "compare its elements with a number or an array, use nf.equal or nf.not_equal."
            )
        return self is other

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            f"Python cannot branch on {name_of(self)}: it has no value until the graph runs. "
            "Use nf.cond to choose a branch, or nf.where to choose element by element."
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise DTypeError(
            f"{name_of(self)} is a node in a graph and holds no numbers. Use the nf function of "
            "the same name (nf.stack for a list of tensors), or fetch the numbers with nf.run."
        )

    def __float__(self) -> NoReturn:
        self.__array__()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {dims.show(self.shape)} {self.dtype}>"


class Variable(Tensor):
    """State that persists between runs. Each session keeps its own value for it."""

    __slots__ = ()

    @property
    def initial(self) -> Array:
        """The value with which every session starts."""
        value: Array = self.node.attrs["value"]
        return value

    @property
    def trainable(self) -> bool:
        """Whether an optimiser picks it up by default."""
        return bool(self.node.attrs["trainable"])
