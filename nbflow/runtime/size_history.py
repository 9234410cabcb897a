"""The policy for changing shapes: which sizes get a plan of their own, and which are padded.

A padded plan sums in another order than an exact one, so the choice shows in the last bits. It
therefore depends only on the sizes that a step has been fed, never on time or on what is cached:

- The first sizes are the usual ones, and get an exact plan.
- A dim that has had another size varies from then on, and is padded up to a bound.
- Sizes that go on repeating get an exact plan too. Each such plan takes twice as many repeats.

A fit has to resume bit for bit. So it does without the third rule, which counts calls, and saves
what the first two remember. Its batch dim is masked from the start, for a short last batch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbflow.compiler.sizes import Sizes
from nbflow.ir import dims
from nbflow.ir.graph import Value

_REPEATS = 8
_SHARE = 8
"""Sizes repeat if they have come `_REPEATS` times: in a row, or in one of every so many calls."""

_MOST_COUNTED = 1024


class SizeHistory:
    """What a step remembers of the sizes that it has been fed."""

    counts_repeats = True

    def __init__(self) -> None:
        self.calls = 0
        self.version = object()
        """Replaced whenever an earlier answer of `padding` may no longer hold."""
        self._usual: dict[str, int] = {}
        self._varied: set[str] = set()
        self._repeats = Counter[tuple[tuple[str, int], ...]]()
        self._streak: tuple[Sizes, int, int] = {}, 0, 0
        """The sizes of the latest padded runs in a row, and the numbers of the first and last."""
        self._exact: list[Sizes] = []

    def padding(self, sizes: Sizes) -> dict[str, int | None]:
        """Take note of `sizes`. The symbols to pad, each with its bound if that is settled."""
        unusual = {name for name, n in sizes.items() if self._usual.setdefault(name, n) != n}
        if not unusual <= self._varied:
            self._varied, self.version = self._varied | unusual, object()
        if not unusual or sizes in self._exact:
            return {}
        return {name: None for name in sizes if name in self._varied}

    def count(self, sizes: Sizes) -> None:
        """Take note of a padded run, if it `counts_repeats`."""
        if len(self._repeats) >= _MOST_COUNTED:
            self._repeats, self.calls = Counter(), 0
        self._repeats[key := tuple(sizes.items())] += 1
        before, first, last = self._streak
        first = first if (before, last) == (sizes, self.calls - 1) else self.calls
        self._streak, enough = (sizes, first, self.calls), _REPEATS << len(self._exact)
        often = self._repeats[key] >= max(enough, self.calls // _SHARE)
        if often or self.calls - first + 1 >= enough:
            self._exact.append(sizes)
            self.version = object()


class FitHistory(SizeHistory):
    """The size history of a fit, whose batches are of the tensors `fed`.

    With `short`, one batch of a pass may have fewer rows than the others, which have `rows` if that
    is known. `saved` is what `saved()` gave for the same fit, perhaps in another process.
    """

    counts_repeats = False  # a step that is taken again after an interrupt would count twice

    def __init__(
        self,
        fed: Sequence[Value],
        *,
        short: bool,
        rows: int | None = None,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._fed = fed
        self._batch = _symbols(x.shape[0] for x in fed if x.ndim) if short else []
        self._usual = dict.fromkeys(self._batch, rows) if rows else {}
        self._short: dict[str, int] = {}
        for name, (usual, fewer, varied) in zip(self._names(), (saved or {}).get("dims", ())):  # noqa: B905
            self._usual |= {} if usual is None else {name: usual}
            self._short |= {} if fewer is None else {name: fewer}
            self._varied |= {name} if varied else set()

    def saved(self) -> dict[str, Any]:
        """What has to be kept to resume, as JSON. Dims go by position, since some have no name."""
        names = self._names()
        return {
            "dims": [[self._usual.get(k), self._short.get(k), k in self._varied] for k in names]
        }

    def padding(self, sizes: Sizes) -> dict[str, int | None]:
        full: dict[str, int] = {}
        for name in set(self._batch).intersection(sizes) - self._varied:
            size, rows = sizes[name], self._usual.setdefault(name, sizes[name])
            if size == rows or (size < rows and self._short.setdefault(name, size) == size):
                full[name] = rows
        return super().padding({**sizes, **full}) | full

    def _names(self) -> list[str]:
        return _symbols(dim for x in self._fed for dim in x.shape)


def _symbols(found: Iterable[dims.Dim]) -> list[str]:
    return list(dict.fromkeys(name for dim in found for name in sorted(dims.symbols(dim))))
