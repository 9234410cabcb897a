"""The trials as a table, for the live display and for the result."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbflow.sweeps.trials import Trial, shown
from nbflow.viz.markup import printable

_MOST_ROWS = 50
_MOST_COLUMNS = 8


class Row(NamedTuple):
    """How one trial shows at the moment."""

    trial: Trial
    status: str
    values: Mapping[str, Any]
    colour: str | None = None


def tally(trials: Sequence[Trial]) -> str:
    """The count of each status, such as `6 finished, 2 failed`."""
    counts = Counter(trial.status for trial in trials)
    order = ("finished", "failed", "cancelled", "running", "waiting")
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])  # type: ignore[index]


def table_html(rows: Sequence[Row]) -> str:
    """The table. Of too many rows, it keeps those that are running or have failed."""
    urgent = sorted(
        range(len(rows)), key=lambda n: rows[n].trial.status not in ("running", "failed")
    )
    numbers = sorted(urgent[:_MOST_ROWS])
    params = list(dict.fromkeys(k for n in numbers for k in rows[n].trial.params))[:_MOST_COLUMNS]
    names = list(dict.fromkeys(k for n in numbers for k in rows[n].values))[:_MOST_COLUMNS]
    heads = "".join(f"<th>{_text(name)}</th>" for name in ["trial", *params, "status", *names])
    body = "".join(_row_html(n, rows[n], params, names) for n in numbers)
    more = f"<div>and {len(rows) - _MOST_ROWS:,} more</div>" if len(rows) > _MOST_ROWS else ""
    return f"<table><thead><tr>{heads}</tr></thead><tbody>{body}</tbody></table>{more}"


def _row_html(number: int, row: Row, params: Sequence[str], names: Sequence[str]) -> str:
    key = f'<span style="color:{row.colour}">■</span>&nbsp;' if row.colour else ""
    cells = [f"<td>{key}{number}</td>", _cells(row.trial.params, params), f"<td>{row.status}</td>"]
    if row.trial.status == "failed":
        cause = _text((row.trial.error or "").partition("\n")[0], 120)
        cells.append(f'<td colspan="{max(1, len(names))}" style="text-align:left">{cause}</td>')
    else:
        cells.append(_cells(row.values, names))
    return f"<tr>{''.join(cells)}</tr>"


def _cells(values: Mapping[str, Any], names: Sequence[str]) -> str:
    return "".join(f"<td>{_text(shown(values.get(name, '')))}</td>" for name in names)


def _text(text: object, limit: int = 40) -> str:
    return html.escape(printable(text, limit))
