"""`Tensor` and `Variable`: values with NumPy's operators."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError, UnknownLengthError
from nbflow.ir.graph import Node, Value
from nbflow.ir.habits import misfit, refusing
from nbflow.ir.messages import name_of, warn
from nbflow.ir.traversal import ordered
from nbflow.ir.types import Array
from nbflow.ops.core import numpy_protocols
from nbflow.ops.core.foreign_names import FOREIGN_ATTRIBUTES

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


def _comparison(name: str) -> Callable[[object, object], Any]:
    def compare(a: Any, b: Any) -> Any:
        if isinstance(b, Tensor):
            return _Comparison(name, a, b)
        numbers = isinstance(b, int | float | list | np.ndarray | np.generic | dims.Size)
        return getattr(ops, name)(a, b) if numbers else NotImplemented

    return compare


@refusing(FOREIGN_ATTRIBUTES)
class Tensor(Value):
    """A value in a graph. It has a shape and a type; it has numbers only when a session runs it.

    Operators and NumPy's functions build more graph.

    >>> x = nf.constant([1, 2, 3])
    >>> nf.run(np.sum(x * x == 4)).item()
    1
    """

    __slots__ = ()
    __pandas_priority__ = 5000  # above a frame's, so that `series * tensor` calls our operator

    def __init__(self, node: Node, position: int = 0, type_: Any = None, **foreign: Any) -> None:
        if type_ is None:
            remedy = (
                "Write nf.variable(value) for weights, or nf.constant(value) for fixed numbers."
            )
            raise misfit(f"A {type(self).__name__} is not made by calling its class", remedy)
        Value.__init__(self, node, position, type_)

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
    argmin = _method("argmin")
    any = _method("any")
    all = _method("all")
    cumsum = _method("cumsum")
    cumprod = _method("cumprod")
    swapaxes = _method("swapaxes")
    dot = _method("dot")
    round = _method("round")
    clip = clamp = _method("clip")

    # PyTorch's methods that can mean only one thing.
    abs = _method("abs")
    exp = _method("exp")
    log = _method("log")
    sqrt = _method("sqrt")
    square = _method("square")
    tanh = _method("tanh")
    sigmoid = _method("sigmoid")
    relu = _method("relu")
    softmax = _method("softmax")
    log_softmax = _method("log_softmax")
    detach = _method("stop_gradient")
    unsqueeze = _method("expand_dims")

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

    view = reshape

    def float(self) -> Tensor:
        """The same as `nf.cast(self, float)`, in the default float type."""
        return ops.cast(self, None)

    def long(self) -> Tensor:
        """The same as `nf.cast(self, "int64")`."""
        return ops.cast(self, "int64")

    def ravel(self) -> Tensor:
        """The elements on one axis."""
        return ops.reshape(self, -1)

    def permute(self, *axes: Any) -> Tensor:
        """The same as `nf.transpose(self, axes)`."""
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def transpose(self, *axes: Any) -> Tensor:
        """The same as `nf.transpose(self, axes)`. Two axes of more than two are exchanged."""
        if len(axes) == 2 and self.ndim > 2:
            return ops.swapaxes(self, *axes)
        if axes in ((0, 1), (-2, -1)) and self.ndim == 2:
            warn(
                f"As in NumPy, transpose{axes} gives the new order of the axes, so it changes "
                "nothing. To exchange them as in PyTorch, write x.T or x.swapaxes(0, 1)."
            )
        return self.permute(*axes)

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

    def __len__(self) -> int:
        return self._rows("take the length of", "Write x.shape[0], which works in arithmetic.")

    def __iter__(self) -> Iterator[Tensor]:
        remedy = (
            "Loop with nf.scan. If you meant to unpack a pair, this is one tensor: recurrent "
            "layers give their state with return_state=True, and nf.argmax gives positions."
        )
        return (self[row] for row in range(self._rows("loop over", remedy)))

    def _rows(self, action: str, remedy: str) -> int:
        if not self.shape:
            raise DTypeError(f"Python cannot {action} {name_of(self)}: it is a scalar.")
        if not isinstance(rows := self.shape[0], int):
            raise UnknownLengthError(
                f"Python cannot {action} {name_of(self)}: its size {rows} is known only when the "
                f"graph is fed.\n  {origin.current()}\n{remedy}"
            )
        return rows

    __hash__ = Value.__hash__
    __eq__ = _comparison("equal")
    __ne__ = _comparison("not_equal")

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            f"Python cannot branch on {name_of(self)}: it has no value until the graph runs.\n"
            f"  {origin.current()}\nCombine tests with & and |. "
            "Use nf.cond to choose a branch, or nf.where to choose element by element."
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise DTypeError(
            f"{name_of(self)} is a node in a graph and holds no numbers.\n  {origin.current()}\n"
            "Fetch them with nf.run, or use an op of nf (nf.stack for a list of tensors)."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return numpy_protocols.call_ufunc(ops, ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return numpy_protocols.call_function(ops, function, args, dict(options))

    def __float__(self) -> NoReturn:
        self.__array__()

    __int__ = __round__ = __array__

    def __format__(self, spec: str) -> str:
        return self.__float__() if spec[-1:] in list("defg%") else format(str(self), spec)

    def __repr__(self) -> str:
        kind = "Variable" if isinstance(self, Variable) else "Tensor"
        return f"<{kind} {self.name} {dims.show(self.shape)} {self.dtype}>"


class _Comparison(Tensor):
    """`a == b` or `a != b` for two tensors: element-wise, but true or false by identity.

    `in`, `list.index` and dicts ask `==` whether two tensors are the same one, whatever their
    shapes. So the node is built only when something reads this as a tensor.
    """

    __slots__ = ("_operands",)

    def __init__(self, name: str, a: Tensor, b: Tensor) -> None:
        self._operands = name, a, b

    def __bool__(self) -> bool:  # type: ignore[override]
        name, a, b = self._operands
        return (a is b) == (name == "equal")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.dispatch_table[Tensor](self)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in Value.__slots__:
            name, a, b = self._operands
            built = getattr(ops, name)(a, b)
            Value.__init__(self, built.node, 0, built.type)
            self.node.outputs = (self,)
        return object.__getattribute__(self, attribute)


class Variable(Tensor):
    """State that persists between runs. Each session keeps its own value for it."""

    __slots__ = ("frozen",)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.frozen = False
        """Whether trainers that are made from now on leave it alone. `module.freeze()` sets it."""

    def __iadd__(self, change: Any) -> Tensor:
        return self._not_in_place("+", change) + change

    def __isub__(self, change: Any) -> Tensor:
        return self._not_in_place("-", change) - change

    def _not_in_place(self, sign: str, change: Any) -> Tensor:
        """Warn at `w -= rate * gradient`, which trains in NumPy and PyTorch."""
        nodes = ordered([change]) if isinstance(change, Tensor) else []
        if isinstance(change, np.ndarray) or any(n.origin.role == "gradient" for n in nodes):
            warn(
                f"{sign}= builds a new tensor, and leaves the variable {name_of(self)} as it is. "
                f"To change it, write nf.run(..., updates={{w: w {sign} change}})."
            )
        return self

    @property
    def initial(self) -> Array:
        """The value with which every session starts."""
        return np.asarray(self.node.attrs["value"])  # a pretrained one is read from its file now

    @property
    def trainable(self) -> bool:
        """Whether an optimiser picks it up by default."""
        return bool(self.node.attrs["trainable"]) and not self.frozen

    @trainable.setter
    def trainable(self, wanted: bool) -> None:
        if wanted and not self.node.attrs["trainable"]:
            raise misfit(
                f"{name_of(self)} was not built as a trainable variable",
                "Build it as a float with trainable=True, or name it in the trainer's variables=.",
            )
        self.frozen = not wanted
