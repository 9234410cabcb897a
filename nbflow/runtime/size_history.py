"""The policy for changing shapes: which sizes get a plan of their own, and which are padded.

A padded plan sums in another order than an exact one, so the choice shows in the last bits. It
therefore depends only on the sizes that a step has been fed, never on time or on what is cached:

- The first sizes are the usual ones, and get a plan of their own.
- That plan masks the batch dim, so that it also serves one smaller size: the short last batch.
- A dim that has had any other size varies from then on, and is padded up to a bound.
- New bounds borrow the plan of larger ones, until that has wasted as long as compiling takes.
- Sizes that go on repeating get an exact plan: soon if no other padded sizes come between them, and
  otherwise once it pays. Each such plan takes twice as many repeats.

A fit has to resume bit for bit. The last two rules count calls, so a fit borrows nothing, and gets
an exact plan only from the next fit on. It saves what the other rules remember.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbflow.compiler.sizes import Sizes, all_nodes
from nbflow.ir import dims
from nbflow.ir.graph import Kind, Value

REPEATS = 8
"""Padded runs in a row."""

_SCATTERED_REPEATS, _SHARE = 256, 8
"""Runs among others, of which they have to be one in so many. A narrow range of lengths gives such
runs for each length, and so does a short batch in every pass over a small data set."""

_MOST_COUNTED = 1024

_EARLY_CALLS, _LEAST_DEBT = 256, 1 / 8
"""In so many first calls, a loan ends once it is on course to waste a compilation by the last of
them, and has wasted so much of one."""

_MOST_LENDERS = 64


class Loan(NamedTuple):
    """A run at `borrowed` bounds in place of its `own` wastes so much of a compilation."""

    own: Sizes
    borrowed: Sizes
    waste: float


class SizeHistory:
    """What a step remembers of the sizes that it has been fed."""

    def __init__(self) -> None:
        self.calls = 0
        self.version = object()
        """Replaced whenever an earlier answer of `padding` may no longer hold."""
        self.batch: list[str] | None = None
        """The symbols that count rows, if they are known."""
        self.usual: dict[str, int] = {}
        """The first size of each symbol."""
        self._short: dict[str, int] = {}
        self.varied: set[str] = set()
        """The symbols that are padded wherever they are not the usual size."""
        self._repeats = Counter[tuple[tuple[str, int], ...]]()
        self._streak: tuple[Sizes, int, int] = {}, 0, 0
        """The sizes of the latest padded runs in a row, how many, and the number of the last."""
        self._exact: list[Sizes] = []
        self._planned = deque[Sizes](maxlen=_MOST_LENDERS)
        """The latest bounds to get a plan, each with the sizes that are not padded."""
        self.too_large = deque[Sizes](maxlen=_MOST_LENDERS)
        """The latest of those for which there was no room."""
        self._unlent = deque[Sizes](maxlen=_MOST_LENDERS)
        self._debts = defaultdict[Hashable, float](float)

    def padding(self, sizes: Sizes, guessed: Sequence[str] = ()) -> dict[str, int | None]:
        """Take note of `sizes`. The symbols to pad, each with its bound if that is settled.

        `guessed` stands in for `batch`, where that is not known.
        """
        unusual = {name for name, n in sizes.items() if self.usual.setdefault(name, n) != n}
        full: dict[str, int | None] = {}
        for name in set(guessed if self.batch is None else self.batch).intersection(sizes):
            size, rows = sizes[name], self.usual[name]
            if rows < 2 or (unusual and name in self.varied):
                continue
            if size == rows or (size < rows and self._short.setdefault(name, size) == size):
                full[name] = rows
        if not (unusual := unusual - set(full)) <= self.varied:
            self.varied, self.version = self.varied | unusual, object()
        if sizes in self._exact:
            return {}
        return {name: None for name in sizes if unusual and name in self.varied} | full

    def borrow(self, bounds: Sizes, roomy: Sizes, waste: Callable[[Sizes], float]) -> Loan | None:
        """Take note of `bounds`. The larger ones to run at for now, which `waste` the least.

        If no plan can be lent, one is made for `roomy` bounds, which will also serve larger sizes.
        """
        if bounds in self._planned:
            return None
        lenders = (other for other in self._planned if other not in self._unlent)
        same = (other for other in lenders if other.keys() == bounds.keys())
        larger = (other for other in same if all(other[k] >= n for k, n in bounds.items()))
        loans = (Loan(bounds, other, waste(other)) for other in larger)
        loan = min(loans, key=lambda loan: loan.waste, default=None)
        if loan and loan.waste < _LEAST_DEBT:
            return loan
        chosen = bounds if roomy in self._unlent else roomy
        if chosen not in self._planned:
            self._plan(chosen)
        return None if chosen == bounds else Loan(bounds, chosen, waste(chosen))

    def charge(self, loan: Loan) -> None:
        """Take note of a run on `loan`."""
        self._debts[key := frozenset(loan.own.items())] += loan.waste
        if self._debts[key] >= min(1, max(_LEAST_DEBT, self.calls / _EARLY_CALLS)):
            del self._debts[key]
            self._plan(loan.own)

    def stop_lending(self, bounds: Sizes) -> None:
        """Take note that the plan of `bounds` takes too much memory to be lent."""
        if bounds not in self._unlent:
            self._unlent.append(bounds)

    def counts(self, sizes: Sizes) -> bool:
        """Whether padded runs at `sizes` have to be told to `count`."""
        return sizes != self.usual

    def count(self, sizes: Sizes, waste: Callable[[], float]) -> None:
        """Take note of a padded run, whose padding takes `waste()` of a compilation's time."""
        if len(self._repeats) >= _MOST_COUNTED:
            self._repeats, self.calls = Counter(), 0
        self._repeats[key := tuple(sizes.items())] += 1
        repeats, short = self._repeats[key], sizes == self.usual | self._short
        before, streak, last = self._streak
        streak = streak + 1 if before == sizes and (last == self.calls - 1 or not short) else 1
        self._streak, scale = (sizes, streak, self.calls), 1 << len(self._exact)
        often = repeats >= max(REPEATS * scale, self.calls // _SHARE) and (
            repeats >= _SCATTERED_REPEATS * scale or (not short and repeats * waste() >= 1)
        )
        if often or streak >= REPEATS * scale:
            self._make_exact(sizes)

    def _plan(self, bounds: Sizes) -> None:
        self._planned.append(bounds)
        self.version = object()

    def _make_exact(self, sizes: Sizes) -> None:
        self._exact.append(sizes)
        self.version = object()


class FitHistory(SizeHistory):
    """The size history of a fit, whose batches are of the tensors `fed`.

    With `short`, one batch of a pass may have fewer rows than the others. If they are known, it has
    `last` and they have `rows`. `saved` is what `saved()` gave for the same fit, perhaps in another
    process, or for the fit before it.
    """

    def __init__(
        self,
        fed: Sequence[Value],
        *,
        short: bool,
        rows: int = 0,
        last: int = 0,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._fed, self._follows = fed, False
        self.repeated = False
        """Whether padded sizes have earned an exact plan, so that the next fit starts afresh."""
        self._rows = _leading(fed) if rows else []
        self.batch = (self._rows or _of_examples(fed) or None) if short else []
        self.usual = dict.fromkeys(self._rows, rows)
        self._short = dict.fromkeys(self._rows, last) if short and last else {}
        kept = zip(self._names(), saved.get("dims", ()), strict=False) if saved else ()
        for name, (usual, fewer, varied) in kept:
            self.usual |= {} if usual is None else {name: usual}
            self._short |= {} if fewer is None else {name: fewer}
            self.varied |= {name} if varied else set()

    def saved(self) -> dict[str, Any]:
        """What has to be kept to resume, as JSON. Dims go by position, since some have no name."""
        names = self._names()
        return {"dims": [[self.usual.get(k), self._short.get(k), k in self.varied] for k in names]}

    def follow(self, earlier: FitHistory) -> None:
        """Go on from a pass over other data. Only a known batch size starts afresh.

        Such passes are never resumed, so sizes that repeat get their exact plan.
        """
        self.usual |= {name: n for name, n in earlier.usual.items() if name not in self._rows}
        self.varied = earlier.varied.difference(self._rows)
        self._exact, self.too_large, self._follows = earlier._exact, earlier.too_large, True
        self.count_on(earlier)
        self.share_routes(earlier)

    def count_on(self, earlier: FitHistory) -> None:
        """Take over the counts of padded runs."""
        self.calls, self._repeats, self._streak = earlier.calls, earlier._repeats, earlier._streak

    def share_routes(self, earlier: FitHistory) -> None:
        """Keep what was decided for `earlier`, if this history would decide the same."""
        if self._state() == earlier._state():
            self.version = earlier.version

    def borrow(self, bounds: Sizes, roomy: Sizes, waste: Callable[[Sizes], float]) -> None:
        return None

    def _make_exact(self, sizes: Sizes) -> None:
        if self._follows:
            super()._make_exact(sizes)
        else:  # a step that is taken again after an interrupt counts twice
            self.repeated = True

    def _state(self) -> object:
        return self.batch, self.usual, self._short, self.varied, self._exact, self.too_large

    def _names(self) -> list[str]:
        return _symbols(dim for x in self._fed for dim in x.shape)


def batch_symbols(fed: Sequence[Value], sizes: Sizes, results: Sequence[Value]) -> list[str]:
    """The symbols that seem to count the examples of a batch. A wrong answer only costs time.

    One that is called "batch" does, wherever it is. Others have one size, and come after the steps
    of a loop, or lead the feeds, or are unnamed and come after features.
    """
    if "batch" in sizes:
        named = {x for x in fed if "batch" in x.shape}
        axes = sorted({0, *dims.batch_axes([x.shape for x in named])})
        others = (x.shape[axis] for x in fed if x not in named for axis in axes if axis < x.ndim)
        return ["batch", *(name for name in _unnamed(others) if sizes[name] == sizes["batch"])]
    lengths = [node.attrs["length"] for node in all_nodes(results) if node.op.kind is Kind.SCAN]
    looped, tables = set(_symbols(lengths)), [x for x in fed if x.ndim > 1]
    steps = [x for x in tables if lengths and looped.issuperset(dims.symbols(x.shape[0]))]
    found = _symbols(x.shape[1] for x in steps)
    if found and looped.isdisjoint(_symbols(x.shape[1] for x in tables)):
        others = (dim for x in fed for dim in x.shape[:2] if looped.isdisjoint(dims.symbols(dim)))
        return [name for name in _symbols(others) if sizes[name] == sizes[found[0]]]
    fixed = [x for x in tables if isinstance(x.shape[0], int)]
    features = {(x.ndim, x.dtype.kind) for x in fixed if x.shape[0] != 1} == {(2, "f")}
    found = _leading(fed) + _unnamed(x.shape[1] for x in fixed if features)
    rows = [name for name in found if sizes[name] == sizes[found[0]]]
    # Ids of another number are a graph's edges. Graphs differ in all their sizes, or in none.
    return rows if set(rows).issuperset(_leading([x for x in fed if x.dtype.kind != "f"])) else []


def _leading(fed: Sequence[Value]) -> list[str]:
    return _symbols(x.shape[0] for x in fed if x.ndim)


def _of_examples(fed: Sequence[Value]) -> list[str]:
    shapes = [x.shape for x in fed if x.ndim]
    return _symbols(map(operator.getitem, shapes, dims.batch_axes(shapes)))


def _unnamed(found: Iterable[dims.Dim]) -> list[str]:
    return [name for name in _symbols(found) if name.startswith(dims.UNNAMED)]


def _symbols(found: Iterable[dims.Dim]) -> list[str]:
    return list(dict.fromkeys(name for dim in found for name in sorted(dims.symbols(dim))))
