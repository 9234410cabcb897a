"""Choosing the bounds at which a padded graph runs.

Every bound costs a compilation, and every size below its bound wastes work. So the steps between
bounds are measured in the shares of `estimates.py`:

- All sizes that run in less than a share have one bound. If the first sizes came near it, larger
  ones are likely, and it may take twice as long.
- Above it, bounds are powers of two. So is that of a small dim in a step that others make heavy.
- Far above it, each doubling is cut in two, and then in four.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from nbflow.compiler.padding.estimates import COSTS, RUNS, Estimate
from nbflow.compiler.padding.padder import COUNT, pad_graph
from nbflow.compiler.passes import specialise
from nbflow.compiler.sizes import Constraints, Sizes
from nbflow.compiler.step_graph import StepGraph
from nbflow.ir import dims
from nbflow.ir.graph import Node, Value
from nbflow.support.lru import recall

_LARGEST_SHARED = 4096
_REACH = 1.5
"""Sizes are expected up to so many times the first."""

_FINER = 48, 128
"""Steps whose padding would take so many shares get twice, and four times, the bounds."""

_APART = 24
"""A small dim leaves the shared bound if, beside large ones, that saves so many shares."""

_WASTEFUL = 10
"""A short batch does without the full one's plan if a run would waste so many compilations."""

_MOST_KEPT = 256

_NEARBY = 32
"""How far below a refused bound others are tried one by one, as for a stride or a split."""


Sharing = Literal["none", "quick", "idle"]
"""Which sizes share the lowest bound: none, those that run quickly, or all up to a bound whose
padding alone runs quickly. The last is higher where padding is skipped."""


class Bounds(NamedTuple):
    """The bound of each symbol. If one could not be padded at all, its name and the reason."""

    sizes: dict[str, int]
    obstacle: tuple[str, Node] | None = None


class PaddedStep:
    """A step in which the symbols in `fixed` have their sizes, and the others are padded.

    The sizes also have to suit `implied`, which is not computed. Products and attentions are told
    of the padding of the symbols in `skipped`.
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
        self._pins = {dim.symbol: node for dim, node in self._pinned.items()}
        self._constraints = Constraints(step.results)
        self._implied = Constraints(filled[len(values) :])
        self._estimate = Estimate(step, COSTS[kind], bool(skipped) and COSTS[kind].skips)
        self._kept: dict[Hashable, Sizes] = {}

    def allows(self, sizes: Sizes) -> bool:
        """Whether the step can run at these true sizes, none of which is 0."""
        return not (self._constraints.refuser(sizes) or self._implied.refuser(sizes))

    def true_sizes(self, sizes: Sizes) -> list[int]:
        """The graph's last feed."""
        return [int(dims.substitute(dim, sizes)) for dim in self._true_dims]

    def compiled_at(self, bounds: Sizes) -> Sizes:
        """The sizes with which `graph` is compiled."""
        return {**bounds, COUNT: len(self._true_dims)}

    def bounds(
        self, sizes: Sizes, settled: Sizes, first: Sizes, sharing: Sharing = "quick"
    ) -> Bounds:
        """Bounds for `sizes`, which the graph allows. Those in `settled` are taken if they fit.

        `first` are the sizes of the step's first run.
        """
        if settled and self.waste(sizes, {**sizes, **settled}) > _WASTEFUL:
            settled = {}  # as when a step that took too long is tried again on a few rows
        pins = {name: self._pins[name] for name in sizes if name in self._pins}
        given = {**settled, **{name: sizes[name] for name in pins}}
        wanted = self._ladder(sizes, given, first, sharing)
        found, obstacle = dict(sizes), next(iter(pins.items()), None)
        for bounds in _candidates(sizes, wanted):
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
        return (self._estimate.idle(bounds) - self._estimate.idle(sizes)) / RUNS

    def _ladder(
        self, sizes: Sizes, settled: Sizes, first: Sizes, sharing: Sharing
    ) -> dict[str, int]:
        powers = {k: 1 << (size - 1).bit_length() for k, size in sizes.items() if k not in settled}
        if not powers:
            return dict(settled)
        reach = _REACH * max(first[name] for name in powers)
        key = tuple(powers.items()), tuple(settled.items()), reach, sharing
        rungs = recall(self._kept, key, self._rungs, _MOST_KEPT, powers, settled, reach, sharing)
        return {**settled, **{name: -(-sizes[name] // gap) * gap for name, gap in rungs.items()}}

    def _rungs(self, powers: Sizes, settled: Sizes, reach: float, sharing: Sharing) -> Sizes:
        """How far apart the bounds are, for sizes that round up to these `powers` of two."""
        idle = self._estimate.idle
        time = idle if sharing == "idle" else self._estimate.full
        shared = 1 if sharing == "none" else _LARGEST_SHARED
        while shared > 1:
            if time({**settled, **dict.fromkeys(powers, shared)}) <= 1 + (shared // 2 < reach):
                break
            shared //= 2
        tops = {**settled, **{name: max(shared, power) for name, power in powers.items()}}
        for name, power in powers.items():
            lower = {**tops, name: power}
            tops = lower if idle(tops) - idle(lower) > _APART else tops
        cuts = 2 << sum(idle(tops) > limit for limit in _FINER)
        return {name: max(tops[name] // cuts, min(shared, tops[name])) for name in powers}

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


def _candidates(sizes: Sizes, wanted: dict[str, int]) -> Iterator[dict[str, int]]:
    """`wanted`; then bounds that keep the gaps between the largest sizes, for a cache and mask."""
    yield wanted
    names = sorted(sizes, key=lambda name: -sizes[name])
    gap = sum(wanted[name] - sizes[name] for name in names[:1])
    for count in range(len(names), 1, -1) if gap else ():
        yield {**sizes, **{name: sizes[name] + gap for name in names[:count]}}
