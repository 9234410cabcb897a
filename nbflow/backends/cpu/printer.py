"""Printing a kernel as an LLVM function over a range of its tiles.

No tile is ragged on an outer axis: the last one is moved back until it fits. It then computes some
elements a second time, to the same values. Only a reduction along the lanes has a masked tail.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence

from nbflow.backends.cpu.accesses import Place, Point, any_lane, index_value, require, same_along
from nbflow.backends.cpu.llvm_text import FunctionText, Reg, literal, vector
from nbflow.backends.cpu.prefetching import prefetch_distance, prefetched_for_epilogue
from nbflow.backends.cpu.primitives import compute, primitive
from nbflow.backends.cpu.skipping import padding_tests
from nbflow.backends.cpu.tiling import Tiling, epilogue_tiling, tile_order
from nbflow.compiler.kernels.kernel import Kernel, guard_of, in_order, neutral, offset_of
from nbflow.ir import scalar
from nbflow.ir.index import Axis, Index
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import INT32, INT64

Values = dict[Scalar, Reg]

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "add": operator.add,
    "dot": operator.add,
    "mul": operator.mul,
    "max": lambda total, x: scalar.maximum(x, total),
    "min": lambda total, x: scalar.minimum(x, total),
}
"""An extreme tests its first operand for NaN, and that should not have to wait for the total."""

_IGNORING_NAN: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "max": lambda a, b: scalar.select(a > b, a, b),
    "min": lambda a, b: scalar.select(a < b, a, b),
}

_UNROLL_UP_TO = 32
"""An inner loop with no more instructions than this in all its iterations is unrolled."""

_MOST_KEPT = 256
"""Vectors of one value that wait on the stack for a later loop. They fit in the first cache."""

_LONG_KERNEL = 2**24
"""A kernel with more scalar operations than this looks at the stop flag before each tile."""

_LONG_LOOP = 2**18
"""An inner loop with more instructions than this in all looks at it in each iteration."""


def print_kernel(kernel: Kernel, tiling: Tiling) -> FunctionText:
    """The LLVM function of a kernel. Its `%args` holds the addresses of `kernel.buffers`."""
    printer = _Printer(kernel, tiling)
    printer.text.loop(Reg("%begin", INT64), Reg("%end", INT64), [], printer.tile)
    return printer.text


def _worth_keeping(kernel: Kernel, tiling: Tiling) -> set[Scalar]:
    """The exponentials that a later loop would compute again, as that of a softmax does."""
    if len(kernel.inner) != 1 or tiling.vectors > 1 or tiling.steps(kernel.inner) > _MOST_KEPT:
        return set()
    loops = Counter(code for _, loop in kernel.phases for code in loop if code.op == "exp")
    return {code for code, count in loops.items() if count > 1}


class _Printer:
    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self.kernel, self.tiling, self.text = kernel, tiling, FunctionText()
        self._bases = {b: self.text.argument(number) for number, b in enumerate(kernel.buffers)}
        self._tests = padding_tests(kernel)
        self._awaited = prefetched_for_epilogue(kernel, tiling)
        self._keepable = _worth_keeping(kernel, tiling)
        self._kept: dict[Scalar, tuple[str, Reg]] = {}
        """The stack array of each that an earlier loop has filled, and a register of its type."""

    def tile(self, number: Reg, _: list[Reg]) -> list[Reg]:
        if self.kernel.work > _LONG_KERNEL:
            self.text.return_if_stopped()
        corner = self._corner(number)
        tiling = self.tiling
        points = [
            corner.shifted(tiling.unrolled, row).shifted(tiling.axis, offset)
            for row in range(tiling.rows)
            for offset in self._vector_offsets()
        ]
        for code, point in itertools.product(self._awaited, points[:: tiling.vectors]):
            self._prefetch(code, point, 0)
        values: list[Values] = [{} for _ in points]
        for once, loop in self.kernel.phases:
            product = self.kernel.product
            if product is not None and not loop and len(points) > 1 and len(once) > 2:
                self._epilogue(corner, product, [known[product] for known in values])
                break
            for point, known in zip(points, values, strict=True):
                self._run(once, point, known)
            if loop:
                self._inner_loop(loop, points, values)
        return []

    def _corner(self, number: Reg) -> Point:
        """The first position of a tile."""
        tiling, text = self.tiling, self.text
        valid = min(tiling.lanes, tiling.axis.size) if tiling.axis in self.kernel.outer else None
        point = Point({}, tiling.axis, tiling.lanes, valid or tiling.lanes)
        covered = {axis: tiling.span(axis) for axis in self.kernel.outer}
        starts: dict[Axis, Reg] = {}
        loops = [(axis, count) for axis, count in tile_order(self.kernel, tiling) if count > 1]
        for depth, (axis, count) in reversed(list(enumerate(loops))):
            place = text.value(f"urem {number}, {count}") if depth else number
            number = text.value(f"udiv {number}, {count}")
            start = text.value(f"mul nuw nsw {place}, {covered[axis]}")
            if axis in starts:
                start = text.value(f"add nuw nsw {start}, {starts[axis].text}")
            starts[axis], covered[axis] = start, covered[axis] * count
        for axis in self.kernel.outer:
            if axis in starts and covered[axis] > axis.size:
                last = literal(axis.size - tiling.span(axis))
                starts[axis] = compute(text, scalar.minimum, starts[axis], last)
            point = point.moved(axis, starts.get(axis))
        return point

    def _vector_offsets(self) -> list[int]:
        axis, lanes, vectors = self.tiling[:3]
        return [min(n * lanes, max(0, self.tiling.span(axis) - lanes)) for n in range(vectors)]

    def _run(self, codes: Sequence[Scalar], point: Point, known: Values) -> None:
        for code in codes:
            args = [known[arg] for arg in code.args]
            if code.op == "index":
                known[code] = index_value(self.text, code.payload, point)
            elif code.op == "require":
                require(self.text, self._bases[code.payload.buffer], point, *args)
                known[code] = args[1]
            elif code.op in ("load", "store"):
                guard, offset = (
                    None if x is None else known[x] for x in (guard_of(code), offset_of(code))
                )
                place = Place(self.text, self._bases[code.payload.buffer], code, point, offset)
                if code.op == "load":
                    known[code] = place.load(guard)
                else:
                    place.store(args[0])
            elif point.lanes > 1 and same_along(code, point.axis):
                first: Values = {}
                self._run([*code.args, code], point._replace(lanes=1, valid=1), first)
                known[code] = first[code]
            else:
                known[code] = primitive(self.text, code, args)

    def _inner_loop(self, codes: list[Scalar], points: list[Point], values: list[Values]) -> None:
        """Run `codes` at every inner position, and add their reductions' results to `values`."""
        text, tiling = self.text, self.tiling
        reductions = [code for code in codes if code.op == "reduce"]
        body = codes[: len(codes) - len(reductions)]
        if self.kernel.padding:  # its tests are not needed in the loop
            needed = set(in_order(self.kernel.factors))
            body = [code for code in body if code in needed]
        kept = {code: self._kept[code] for code in body if code in self._kept}
        if kept:
            goals = [*reductions, *(code for code in body if code.op == "store")]
            needed = set(in_order(goals, lambda code: () if code in kept else code.args))
            body = [code for code in body if code in needed and code not in kept]
        across = tiling.axis in self.kernel.inner
        ahead = {code: by for code in body if (by := prefetch_distance(self.kernel, tiling, code))}

        def iteration(moved: list[Point], totals: list[Reg]) -> list[Reg]:
            results, old = [], iter(totals)
            for (code, by), point in itertools.product(ahead.items(), moved[: tiling.vectors]):
                self._prefetch(code, point, by)
            for point, row in zip(moved, values, strict=True):
                known = dict(row)
                for code, (array, like) in kept.items():
                    loaded = f"load {like.type}, ptr {self._slot(array, like, point)}"
                    known[code] = like._replace(text=text.fresh(loaded))
                self._run(body, point, known)
                for code in (code for code in body if code in self._keepable):
                    self._keep(code, known[code], point)
                for reduction in reductions:
                    total = next(old)
                    terms = [known[arg] for arg in reduction.args[:2]]
                    new = self._accumulate(reduction, total, terms)
                    if across and point.mask is not None:
                        new = compute(text, scalar.select, point.mask, new, total)
                    results.append(new)
            return results

        def start(reduction: Scalar) -> Reg:
            lanes = tiling.lanes if across or tiling.axis in self.kernel.varies[reduction] else 1
            return text.splat(primitive(text, neutral(reduction), []), lanes)

        starts = [start(reduction) for _ in points for reduction in reductions]
        size = len(codes) * len(points)
        nest = functools.partial(self._nest, self.kernel.inner, points, starts, iteration, size)
        for test in self._tests:  # if the tile's first position is padding, so are all the others
            any_left = compute(text, lambda left: left > 0, self._left(test, points[0]))
            nest = functools.partial(text.only_if, any_left, nest)
        totals = nest()
        for (known, code), total in zip(itertools.product(values, reductions), totals, strict=True):
            known[code] = self._across_lanes(code, total) if across else total

    def _prefetch(self, code: Scalar, point: Point, ahead: int) -> None:
        Place(self.text, self._bases[code.payload.buffer], code, point, None).prefetch(ahead)

    def _keep(self, code: Scalar, value: Reg, point: Point) -> None:
        if code not in self._kept:
            steps = self.tiling.steps(self.kernel.inner)
            self._kept[code] = self.text.stack_array(value.type, steps), value
        self.text.do(f"store {value}, ptr {self._slot(*self._kept[code], point)}")

    def _slot(self, array: str, like: Reg, point: Point) -> str:
        """The place in a stack array for the iteration at `point`."""
        (axis,) = self.kernel.inner
        position = index_value(self.text, Index.of(axis), point._replace(lanes=1))
        step = self.text.value(f"udiv {position}, {self.tiling.span(axis)}")
        return self.text.pure(f"getelementptr {like.type}, ptr {array}, {step}")

    def _left(self, test: Scalar, point: Point) -> Reg:
        """How far it is to the padding from `point`, which is at 0 on any axis that it lacks."""
        at = dict.fromkeys(self.kernel.inner, (None, 0)) | dict(point.at)
        known: Values = {}
        self._run(in_order(test.args), Point(at, point.axis, 1, 1), known)
        return compute(self.text, operator.sub, known[test.args[1]], known[test.args[0]])

    def _nest(
        self,
        axes: tuple[Axis, ...],
        points: list[Point],
        totals: list[Reg],
        iteration: Callable[[list[Point], list[Reg]], list[Reg]],
        size: int,
    ) -> list[Reg]:
        if not axes:
            return iteration(points, totals)
        axis, lanes = axes[0], self.tiling.lanes if axes[0] == self.tiling.axis else 1
        count, tail = divmod(axis.size, lanes)

        def at(register: Reg | None, offset: int, totals: list[Reg], valid: int = 0) -> list[Reg]:
            moved = [
                p.moved(axis, register, offset)._replace(valid=valid or p.valid) for p in points
            ]
            return self._nest(axes[1:], moved, totals, iteration, size)

        instructions = size * self.tiling.steps(axes)

        def looped(step: Reg, totals: list[Reg]) -> list[Reg]:
            if instructions > _LONG_LOOP:
                self.text.return_if_stopped()
            return at(self.text.value(f"mul nuw nsw {step}, {lanes}"), 0, totals)

        if count < 2 or instructions <= _UNROLL_UP_TO:
            for step in range(count):
                totals = at(None, step * lanes, totals)
        else:
            end = literal(count)
            for test in self._tests:
                if lanes == 1 and test.args[0].payload.stride(axis) == 1:
                    end = compute(self.text, scalar.minimum, self._left(test, points[0]), end)
                    end = compute(self.text, scalar.maximum, end, literal(1))
            totals = self.text.loop(literal(0), end, totals, looped)
        return at(None, count * lanes, totals, tail) if tail else totals

    def _accumulate(self, reduction: Scalar, total: Reg, args: list[Reg]) -> Reg:
        if reduction.payload != "dot":
            return compute(self.text, _COMBINE[reduction.payload], total, *args)
        formula = scalar.fma if reduction.dtype.kind == "f" else lambda a, b, c: a * b + c
        return compute(self.text, formula, *args, total)

    def _across_lanes(self, reduction: Scalar, total: Reg) -> Reg:
        """Reduce the lanes of a vector. An extreme of floats looks for NaN only once."""
        text, kind = self.text, reduction.payload
        if kind not in _IGNORING_NAN or total.dtype.kind != "f" or total.lanes == 1:
            return self._folded(_COMBINE[kind], total)
        has_nan = any_lane(text, compute(text, scalar.isnan, total))
        extreme = self._folded(_IGNORING_NAN[kind], total)
        return compute(text, lambda nan, x: scalar.select(nan, math.nan, x), has_nan, extreme)

    def _folded(self, combine: Callable[[Scalar, Scalar], Scalar], x: Reg) -> Reg:
        """Half of the lanes onto the other half, until one is left."""
        while x.lanes > 1:
            half = x.lanes // 2
            parts = [self._lanes(x, range(first, first + half)) for first in (0, half)]
            x = compute(self.text, combine, *parts)
        return x

    def _lanes(self, x: Reg, lanes: range) -> Reg:
        if len(lanes) == 1:
            return self.text.value(f"extractelement {x}, i32 {lanes[0]}", x.dtype)
        shuffle = f"shufflevector {x}, {x.type} poison, {vector(lanes, INT32)}"
        return self.text.value(shuffle, x.dtype, len(lanes))

    def _epilogue(self, corner: Point, product: Scalar, products: list[Reg]) -> None:
        """What follows a product, as a loop over the tile, so that it is compiled only once."""
        text, tiling = self.text, epilogue_tiling(self.kernel, self.tiling)
        like = products[0]
        spilled = text.stack_array(like.type, len(products))
        for number, register in enumerate(products):
            slot = text.pure(f"getelementptr {like.type}, ptr {spilled}, i64 {number}")
            text.do(f"store {register}, ptr {slot}")
        # Otherwise the constants of the code below stay in registers that the product needs.
        text.free_registers()
        codes = in_order(self.kernel.stores, lambda code: () if code is product else code.args)
        last_vector = literal(max(0, tiling.span(tiling.axis) - tiling.lanes))
        if tiling != self.tiling:
            like = like._replace(lanes=tiling.lanes)
            corner = corner._replace(lanes=tiling.lanes, valid=tiling.lanes)

        def moved(point: Point, axis: Axis, by: Reg) -> Point:
            if axis not in point.at:
                return point
            start = point.at[axis][0] or literal(0)
            return point.moved(axis, text.value(f"add nsw {by}, {start.text}"))

        def row(at_row: Reg, _: list[Reg]) -> list[Reg]:
            def column(at_column: Reg, _: list[Reg]) -> list[Reg]:
                number = compute(text, lambda r, c: r * tiling.vectors + c, at_row, at_column)
                slot = text.pure(f"getelementptr {like.type}, ptr {spilled}, {number}")
                loaded = text.fresh(f"load {like.type}, ptr {slot}, align {like.dtype.itemsize}")
                known = {product: like._replace(text=loaded)}
                offset = compute(text, lambda c: c * tiling.lanes, at_column)
                offset = compute(text, scalar.minimum, offset, last_vector)
                point = moved(moved(corner, tiling.unrolled, at_row), tiling.axis, offset)
                self._run([code for code in codes if code is not product], point, known)
                return []

            return text.loop(literal(0), literal(tiling.vectors), [], column)

        text.loop(literal(0), literal(tiling.rows), [], row)
