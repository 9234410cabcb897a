"""Sums of products of two tensors: `matmul`, and the general contraction behind it."""

from __future__ import annotations

import string
from typing import Any, NamedTuple, cast

import numpy as np

from nbflow.ir import dims
from nbflow.ir.graph import Kind, Node, Rule, Value
from nbflow.ir.messages import name_of, shape_error
from nbflow.ir.types import Array, Type
from nbflow.ops.core.batching import mapped
from nbflow.ops.core.promotion import broadcast_shape, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.views import broadcast_op, broadcast_to, reshape, transpose

_BATCH_LETTERS = string.ascii_uppercase + "abcdefgh"


class Subscripts(NamedTuple):
    """A letter for each axis. A letter occurs in at least two of the three, and once in each."""

    a: str
    b: str
    result: str

    def __str__(self) -> str:
        return f"{self.a},{self.b}->{self.result}"

    def spare(self) -> str:
        """A letter that is not in use."""
        return next(letter for letter in string.ascii_letters if letter not in self.a + self.b)


def _letter_sizes(a: Value, b: Value, subscripts: Subscripts) -> dict[str, dims.Dim | None]:
    """The size of each letter; `None` where the operands disagree about it."""
    of_a = dict(zip(subscripts.a, a.shape, strict=True))
    of_b = dict(zip(subscripts.b, b.shape, strict=True))
    return of_a | {k: dims.agree(of_a.get(k, dim), dim) for k, dim in of_b.items()}


def _infer_contract(a: Value, b: Value, *, subscripts: Subscripts) -> Type:
    sizes = _letter_sizes(a, b, subscripts)
    for letter, size in sizes.items():
        if size is None:
            raise shape_error(f"The product {subscripts} needs one size for {letter}", [a, b])
    return Type(dims.as_shape(sizes[letter] for letter in subscripts.result), a.dtype)


def _infer_matmul(a: Value, b: Value, *, subscripts: Subscripts) -> Type:
    if _letter_sizes(a, b, subscripts)["k"] is None:
        remedy = f"Give {name_of(b)} {a.shape[-1]} {'rows' if b.ndim > 1 else 'elements'}."
        if a.ndim > 2 and b.ndim == 2 and dims.count(a.shape[1:]) == b.shape[0]:
            remedy = f"Flatten each example first, with nf.flatten({name_of(a)})."
        raise shape_error("matmul needs equal inner sizes", [a, b], remedy)
    return _infer_contract(a, b, subscripts=subscripts)


def _reference(a: Array, b: Array, *, subscripts: Subscripts) -> Any:
    return np.einsum(str(subscripts), a, b, optimize=True)


def _vjp(g: Tensor, y: Tensor, a: Tensor, b: Tensor, *, subscripts: Subscripts) -> Any:
    of_a, of_b, of_y = subscripts
    return contract(f"{of_y},{of_b}->{of_a}", g, b), contract(f"{of_a},{of_y}->{of_b}", a, g)


def _batch(node: Node, a: Tensor, b: Tensor, *, subscripts: Subscripts) -> Tensor:
    """One more letter, for those operands that have the new axis. The other is not repeated."""
    new, (in_a, in_b) = subscripts.spare(), mapped(node, [a, b])
    of_a, of_b, of_y = subscripts
    return contract(f"{new * in_a}{of_a},{new * in_b}{of_b}->{new}{of_y}", a, b)


def _simplify(a: Tensor, b: Tensor, *, subscripts: Subscripts) -> Tensor | None:
    for rule in (_as_multiplication, _once_for_repeats):
        if (simpler := rule(a, b, subscripts)) is not None:
            return simpler
    return None


def _once_for_repeats(a: Tensor, b: Tensor, subscripts: Subscripts) -> Tensor | None:
    """Where only one operand has an axis and is repeated along it, so is the result.

    The gradient of a mean over time is such an operand.
    """
    for side, x in enumerate((a, b)):
        letters, others = subscripts[side], subscripts[1 - side]
        repeated = x.node.attrs["axes"] if x.node.op is broadcast_op else ()
        own = [axis for axis in repeated if letters[axis] not in others and x.shape[axis] != 1]
        if own:
            shape = tuple(1 if axis in own else size for axis, size in enumerate(x.shape))
            once = broadcast_to(cast(Tensor, x.node.inputs[0]), shape)
            product = contract(str(subscripts), *((a, once) if side else (once, b)))
            return broadcast_to(product, _infer_contract(a, b, subscripts=subscripts).shape)
    return None


def _as_multiplication(a: Tensor, b: Tensor, subscripts: Subscripts) -> Tensor | None:
    """With nothing to add up, as in one example's gradient, it is a product that can fuse."""
    sizes, result = _letter_sizes(a, b, subscripts), subscripts.result
    if any(size != 1 for letter, size in sizes.items() if letter not in result):
        return None

    def aligned(x: Tensor, letters: str) -> Tensor:
        order = sorted(range(x.ndim), key=lambda axis: result.find(letters[axis]))
        return reshape(transpose(x, order), [sizes[k] if k in letters else 1 for k in result])

    return aligned(a, subscripts.a) * aligned(b, subscripts.b)


def _contraction(name: str, infer: Rule) -> TensorOp:
    return TensorOp(
        name, Kind.CONTRACTION, infer, _reference, _vjp, simplify=_simplify, batch=_batch
    )


contract_op = _contraction("contract", _infer_contract)
matmul_op = _contraction("matmul", _infer_matmul)


def contract(subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """A two-operand einsum such as "ik,kj->ij", within the rules of `Subscripts`."""
    return contract_op(a, b, subscripts=Subscripts(*subscripts.replace("->", ",").split(",")))


def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product, as in NumPy: vectors are accepted, and leading axes broadcast.

    >>> nf.run(nf.matmul([[1, 2], [3, 4]], [1, 10])).tolist()
    [21, 43]
    """
    a, b = promote("matmul", [a, b], "number")
    if not (a.ndim and b.ndim):
        raise shape_error("matmul needs vectors or matrices", [a, b], "Use * for a scalar.")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    if batch is None:
        raise shape_error("matmul needs leading axes that broadcast", [a, b])
    if a.ndim > 2 and b.ndim > 2:
        a, b = broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:])
    letters = _BATCH_LETTERS[: len(batch)]
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    of_a = letters * (a.ndim > 2) + rows + "k"
    of_b = letters * (b.ndim > 2) + "k" + columns
    return matmul_op(a, b, subscripts=Subscripts(of_a, of_b, letters + rows + columns))
