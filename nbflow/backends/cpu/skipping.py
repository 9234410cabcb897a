"""Finding the tests by which a product can tell the tiles and iterations that are padding."""

from __future__ import annotations

from collections.abc import Sequence

from nbflow.compiler.kernels.kernel import Kernel, in_order
from nbflow.ir.index import Axis
from nbflow.ir.scalar import Scalar


def padding_tests(kernel: Kernel) -> list[Scalar]:
    """Tests `position < size`. From where one is false, the product is not needed along any axis.

    The padder gives a matrix product its tests. A convolution or an attention is expanded only
    later, and so has at most the mask on its result.
    """
    if kernel.product is None or any(code.op == "require" for code in in_order(kernel.factors)):
        return []
    masks = (code for code in kernel.code if _is_mask(kernel, code))
    tests = kernel.padding or [test for test in masks if _hides_product(kernel, test)]
    return list(filter(_rises, tests))


def _rises(test: Scalar) -> bool:
    terms = test.args[0].payload.terms
    return all(isinstance(term, Axis) and times > 0 for term, times in terms.items())


def _is_mask(kernel: Kernel, test: Scalar) -> bool:
    if test.op != "lt" or not kernel.varies[test].isdisjoint(kernel.inner):
        return False
    position, size = test.args
    return position.op == "index" and size.op == "load" and not (size.args or kernel.varies[size])


def _hides_product(kernel: Kernel, test: Scalar) -> bool:
    """Whether no store reads the product where `test` is false."""

    def reads(code: Scalar) -> Sequence[Scalar]:
        return code.args[2:] if code.op == "select" and code.args[0] is test else code.args

    return kernel.product not in in_order(kernel.stores, reads)
