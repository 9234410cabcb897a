"""Choosing the bounds at which a padded graph runs.

Every bound costs a compilation, and every size below its bound wastes work. So the steps between
bounds are measured against the time that compiling takes, spread over a thousand runs:

- All sizes that run in less than that share one bound. If the first sizes came near it, larger
  ones are likely, and it may take twice as long.
- Above it, bounds are powers of two. So is that of a small dim in a step that others make heavy.
- Far above it, each doubling is cut in two, and then in four.

The times are estimates from the graph and the kind of device, so the choice is always the same.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, cast

from nbflow.compiler.padding.padder import COUNT, expansion, pad_graph
from nbflow.compiler.passes import specialise
from nbflow.compiler.sizes import Constraints, Sizes, all_nodes, dynamic_dims
from nbflow.compiler.step_graph import StepGraph
from nbflow.ir import dims
from nbflow.ir.dims import Dim, Size
from nbflow.ir.graph import Kind, Node, Value, next_serial
from nbflow.ir.traversal import OlderThan, functions, ordered
from nbflow.ops.neural.attention import attention_gradient_op, attention_op


class Costs(NamedTuple):
    """Rough times on a kind of device, in femtoseconds."""

    multiply_add: int
    element: int
    """Of the result of any other node."""
    launch: int
    """Of one node in one iteration of a loop."""
    skips: bool = False
    """Whether products and attentions skip the padding."""


COSTS = {"cpu": Costs(30_000, 150_000, 20 * 10**6), "gpu": Costs(80, 2_000, 10**9, skips=True)}

_SKIPPED, _SKIPS_UP_TO = 10, 20
"""Skipped padding takes one in so many parts of its time, in a step of up to so many shares of
compiling. A heavier one has its products in libraries, which skip nothing."""

_DEEPEST_SKIPPED = 64
"""An attention with deeper heads stores its scores."""

_COPY = 10**6
"""Of one element of a feed or a fetch."""

_RUNS = 1000
_COMPILE = 2 * 10**12 // _RUNS
"""Of one node, in each of `_RUNS` runs."""

_PARTS = 8
"""About how many nodes a composite expands to."""

_LARGEST_SHARED = 4096
_REACH = 1.5
"""Sizes are expected up to so many times the first."""

_FINER = 48, 128
"""Steps that take so many times the share of compiling get twice, and four times, the bounds."""

_APART = 24
"""A small dim leaves the shared bound if, beside large ones, that saves so many shares."""

_WASTEFUL = 10
"""A short batch does without the full one's plan if a run would waste so many compilations."""

_NEARBY = 32
"""How far below a refused bound others are tried one by one, as for a stride or a split."""


class Bounds(NamedTuple):
    """The bound of each symbol. If one could not be padded at all, its name and the reason."""

    sizes: dict[str, int]
    obstacle: tuple[str, Node] | None = None


class PaddedStep:
    """A step in which the symbols in `fixed` have their sizes, and the others are padded.

    The sizes also have to suit `implied`, which is not computed. Products and attentions skip the
    padding of the symbols in `skipped`.
    """

    def __init__(
        self,
        step: StepGraph,
        implied: Sequence[Value],
        fixed: Sizes,
        kind: str,
        skipped: Container[str] = (),
    ) -> None:
        values = [*step.feeds, *step.results]
        filled = specialise([*values, *implied], fixed)
        step = step.with_values(filled[: len(values)])
        self.graph, self._true_dims, self._pinned, self._extents = pad_graph(step, skipped)
        self._constraints = Constraints(step.results)
        self._implied = Constraints(filled[len(values) :])
        self._step, self._costs, self._skipped = step, COSTS[kind], skipped
        self._excess = functools.lru_cache(256)(self._excess_at)

    def allows(self, sizes: Sizes) -> bool:
        """Whether the step can run at these true sizes, none of which is 0."""
        return not (self._constraints.refuser(sizes) or self._implied.refuser(sizes))

    def true_sizes(self, sizes: Sizes) -> list[int]:
        """The graph's last feed."""
        return [int(dims.substitute(dim, sizes)) for dim in self._true_dims]

    def compiled_at(self, bounds: Sizes) -> Sizes:
        """The sizes with which `graph` is compiled."""
        return {**bounds, COUNT: len(self._true_dims)}

    def bounds(self, sizes: Sizes, settled: Sizes, first: Sizes, shares: bool = True) -> Bounds:
        """Bounds for `sizes`, which the graph allows. Those in `settled` are taken if they fit.

        `first` are the sizes of the step's first run. Unless it `shares`, a bound is less than
        twice its size.
        """
        if settled and self.waste(sizes, {**sizes, **settled}) > _WASTEFUL:
            settled = {}  # as when a step that took too long is tried again on a few rows
        pins = {k: node for k in sizes if (node := self._pinned.get(cast(Size, dims.as_dim(k))))}
        wanted = self._ladder(
            sizes, {**settled, **{name: sizes[name] for name in pins}}, first, shares
        )
        found, obstacle = dict(sizes), next(iter(pins.items()), None)
        for bounds in wanted, *_in_step(sizes, wanted):
            if not self.refuser(sizes, bounds):
                return Bounds(bounds, obstacle)
        for size in sorted({sizes[name] for name in sizes if wanted[name] != sizes[name]}):
            names = [name for name in sizes if sizes[name] == size != wanted[name]]
            top = min(wanted[name] for name in names)
            refuser = self.refuser(sizes, found | dict.fromkeys(names, top))
            found |= dict.fromkeys(names, self._highest(sizes, found, names, top))
            below = {**sizes, **dict.fromkeys(names, size - 1)}
            shared = size > 1 and self.allows(below) and not self.refuser(below, found)
            if refuser and found[names[0]] == size and not shared:
                obstacle = names[0], refuser
        return Bounds(found, obstacle)

    def waste(self, sizes: Sizes, bounds: Sizes) -> float:
        """The time that a run of `sizes` at `bounds` spends on padding, over a compilation's."""
        if bounds == sizes:
            return 0
        return (self._excess(*bounds.items()) - self._excess(*sizes.items())) / _RUNS

    def _ladder(self, sizes: Sizes, settled: Sizes, first: Sizes, shares: bool) -> dict[str, int]:
        if not (names := [name for name in sizes if name not in settled]):
            return dict(settled)

        def excess(bounds: Iterable[int]) -> float:
            return self._excess(*settled.items(), *zip(names, bounds, strict=True))

        shared, reach = (
            _LARGEST_SHARED if shares else 1,
            _REACH * max(first[name] for name in names),
        )
        while shared > 1 and excess([shared] * len(names)) > (2 if shared // 2 < reach else 1):
            shared //= 2
        powers = [1 << (sizes[name] - 1).bit_length() for name in names]
        tops = [max(shared, power) for power in powers]
        for at, power in enumerate(powers):
            lower = [*tops[:at], power, *tops[at + 1 :]]
            tops = lower if excess(tops) - excess(lower) > _APART else tops
        cuts = 2 << sum(excess(tops) > limit for limit in _FINER)
        steps = [max(top // cuts, min(shared, top)) for top in tops]
        rounded = (-(-sizes[name] // step) * step for name, step in zip(names, steps, strict=True))
        return {**settled, **dict(zip(names, rounded, strict=True))}

    def _excess_at(self, *bounds: tuple[str, int]) -> float:
        """The time of a run that is nearly all padding, over its share of the time of compiling."""
        times, allowance = self._estimates
        whole, skippable = (int(dims.substitute(t, dict(bounds))) / (allowance or 1) for t in times)
        skips = self._skipped and whole <= _SKIPS_UP_TO
        return whole - skippable * (1 - 1 / _SKIPPED) if skips else whole

    @functools.cached_property
    def _estimates(self) -> tuple[tuple[Dim, Dim], int]:
        step, nodes = self._step, ordered(self._step.results)
        copied = sum(dims.count(x.shape) for x in (*step.feeds, *step.fetches))
        kinds = [node.op.kind for node in all_nodes(step.results)]
        allowance = _COMPILE * (len(kinds) + _PARTS * kinds.count(Kind.COMPOSITE))
        skippable = _time(filter(_skips, nodes) if self._skipped else (), self._costs)
        return (_time(nodes, self._costs) + copied * _COPY, skippable), allowance

    def _highest(self, sizes: Sizes, others: Sizes, names: list[str], top: int) -> int:
        """A bound up to `top` that `names` can share, such as the length of a table they index."""
        low = sizes[names[0]]

        def fits(bound: int) -> bool:
            return not self.refuser(sizes, {**others, **dict.fromkeys(names, bound)})

        for bound in range(top, max(low, top - _NEARBY), -1):
            if fits(bound):
                return bound
        while top - low > 1:
            middle = (low + top) // 2
            low, top = (middle, top) if fits(middle) else (low, middle)
        return low

    def refuser(self, sizes: Sizes, bounds: Sizes) -> Node | None:
        """A node that would go wrong if the true `sizes` were run at `bounds`."""
        for dim, node in self._pinned.items():
            if dims.substitute(dim, bounds) != dims.substitute(dim, sizes):
                return node
        for dim, node in self._extents.items():
            if int(dims.substitute(dim, bounds)) < int(dims.substitute(dim, sizes)):
                return node
        return self._constraints.refuser(bounds)


def _in_step(sizes: Sizes, wanted: Sizes) -> list[dict[str, int]]:
    """Bounds that keep the differences among the largest sizes, as a cache and its mask need."""
    names = sorted(sizes, key=lambda name: -sizes[name])
    gap = sum(wanted[name] - sizes[name] for name in names[:1])
    counts = range(len(names), 1, -1) if gap else ()
    return [{**sizes, **{name: sizes[name] + gap for name in names[:count]}} for count in counts]


def _skips(node: Node) -> bool:
    if node.op in (attention_op, attention_gradient_op):
        depth = node.outputs[0].shape[-1]
        return isinstance(depth, int) and depth <= _DEEPEST_SKIPPED
    return node.op.kind is Kind.CONTRACTION


def _time(nodes: Iterable[Node], costs: Costs) -> Dim:
    """An estimate for those of `nodes` whose time depends on a dynamic dim."""
    total: Dim = 0
    for node in (node for node in nodes if node.inputs and dynamic_dims(node)):
        kind, existing = node.op.kind, OlderThan(next_serial())
        elements = sum(dims.count(x.shape) for x in node.outputs)
        if kind is Kind.CONTRACTION:
            letters, _, kept = node.attrs["subscripts"]
            summed = (
                n for k, n in zip(letters, node.inputs[0].shape, strict=True) if k not in kept
            )
            total += elements * dims.count(summed) * costs.multiply_add
        elif kind is Kind.COMPOSITE and (parts := expansion(node, node.inputs)):
            total += _time(ordered(parts, existing), costs)
        elif kind not in (Kind.VIEW, Kind.WINDOW):
            read = sum(
                dims.count(x.shape) for x in node.inputs[-1:] if kind is not Kind.ELEMENTWISE
            )
            total += (elements + read) * costs.element
            for body in functions(node).values():
                inner = ordered(body.results)
                once = _time(inner, costs) + len(inner) * costs.launch
                total += node.attrs.get("length", 1) * once
    return total
