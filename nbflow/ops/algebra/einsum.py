"""`einsum` and its special cases, as a chain of products of two tensors."""

from __future__ import annotations

import string
from collections import Counter
from typing import Any, NamedTuple

from nbflow.ir import dims
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import shape_error
from nbflow.ops.algebra import reductions
from nbflow.ops.algebra.products import contract, matmul
from nbflow.ops.core.promotion import broadcast_shape, cast, promote
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.ranges import diagonal
from nbflow.ops.shapes.views import broadcast_to, reshape, transpose


class _Term(NamedTuple):
    letters: str
    tensor: Tensor


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """NumPy's Einstein summation, as in `einsum("bij,bjk->bik", a, b)`.

    >>> nf.run(nf.einsum("ij,j->i", [[1, 2], [3, 4]], [1, 10])).tolist()
    [21, 43]
    """
    terms, result = _parse(subscripts, promote("einsum", operands, "number"))
    first, *rest = _broadcast(subscripts, [_without_repeats(term) for term in terms])
    while rest:
        # A partner that shares no letter would make an outer product, which can be huge.
        at = max(range(len(rest)), key=lambda k: bool(set(rest[k].letters) & set(first.letters)))
        second = rest.pop(at)
        later = result + "".join(term.letters for term in rest)
        a, b = _summed(first, later + second.letters), _summed(second, later + first.letters)
        kept = "".join(k for k in dict.fromkeys(later) if k in a.letters + b.letters)
        first = _Term(kept, contract(f"{a.letters},{b.letters}->{kept}", a.tensor, b.tensor))
    letters, tensor = _summed(first, result)
    return transpose(tensor, [letters.index(letter) for letter in result])


def dot(a: Any, b: Any) -> Tensor:
    """The product of scalars, vectors or matrices. For stacks of matrices, use `matmul`.

    >>> nf.run(nf.dot([1, 2], [3, 4])).tolist()
    11
    """
    a, b = promote("dot", [a, b], "number")
    if b.ndim > 2:
        raise shape_error("dot needs a vector or a matrix second", [a, b], "Use nf.matmul.")
    return matmul(a, b) if a.ndim and b.ndim else a * b


def outer(a: Any, b: Any) -> Tensor:
    """The matrix of all products of an element of `a` and an element of `b`.

    >>> nf.run(nf.outer([1, 2], [3, 4])).tolist()
    [[3, 4], [6, 8]]
    """
    a, b = promote("outer", [a, b], "number")
    return reshape(a, (a.size, 1)) * reshape(b, b.size)


def _parse(subscripts: str, xs: list[Tensor]) -> tuple[list[_Term], str]:
    """The letters of each operand and of the result, with spare letters in the place of `...`."""
    left, arrow, result = subscripts.replace(" ", "").replace("...", "_").partition("->")
    parts = left.split(",")
    if len(parts) != len(xs) or not set("".join(parts) + result) <= set(string.ascii_letters + "_"):
        raise GraphError(
            f"einsum needs letters for each of its {len(xs)} operands, with commas between them, "
            f'as in "ij,jk->ik", but was given {subscripts!r}.'
        )
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms, most = [], 0
    for part, x in zip(parts, xs, strict=True):
        hidden = max(x.ndim - len(part) + 1, 0) if "_" in part else 0
        most = max(most, hidden)
        terms.append(_Term(part.replace("_", spare[:hidden][::-1], 1), x))
        if len(terms[-1].letters) != x.ndim or "_" in terms[-1].letters:
            raise shape_error(f"einsum {subscripts!r} needs one letter for each axis", [x])
    counts = Counter(left.replace("_", "").replace(",", ""))
    result = result if arrow else "_" + "".join(sorted(k for k in counts if counts[k] == 1))
    if len(set(result)) != len(result) or not set(result) <= {*counts, "_"}:
        raise GraphError(f"In {subscripts!r}, the result may only use the operands' letters, once.")
    return terms, result.replace("_", spare[:most][::-1])


def _without_repeats(term: _Term) -> _Term:
    letters, x = term
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        a = letters.index(repeated[0])
        b = letters.index(repeated[0], a + 1)
        if dims.agree(x.shape[a], x.shape[b]) is None:
            raise shape_error(f"einsum needs one size for the letter {repeated[0]}", [x])
        square = broadcast_to(x, (*x.shape[:b], x.shape[a], *x.shape[b + 1 :]))
        x = diagonal(square, 0, a, b)
        letters = letters.replace(repeated[0], "", 2) + repeated[0]
    return _Term(letters, x)


def _broadcast(subscripts: str, terms: list[_Term]) -> list[_Term]:
    sizes: dict[str, dims.Dim] = {}
    for letter in dict.fromkeys("".join(term.letters for term in terms)):
        users = [term for term in terms if letter in term.letters]
        shared = broadcast_shape([(x.shape[letters.index(letter)],) for letters, x in users])
        if shared is None:
            rule = f"einsum {subscripts!r} needs one size for the letter {letter}"
            raise shape_error(rule, [term.tensor for term in users])
        (sizes[letter],) = shared
    return [_Term(ks, broadcast_to(x, [sizes[k] for k in ks])) for ks, x in terms]


def _summed(term: _Term, needed: str) -> _Term:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in needed]
    total = cast(reductions.sum(term.tensor, axes), term.tensor.dtype)
    return _Term("".join(letter for letter in term.letters if letter in needed), total)
