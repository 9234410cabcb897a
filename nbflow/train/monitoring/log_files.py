"""A history as CSV text, and reading one back from a CSV log or a checkpoint."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from pathlib import Path

from nbflow.formats import checkpoint_file
from nbflow.ir.errors import FormatError
from nbflow.train.monitoring.history import History

_IN_CHECKPOINT = "trainer/history/"


def csv_text(history: History, first: int) -> str:
    """The rows from the epoch numbered `first`, under a header if that is 0. NaN is left empty."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if not first:
        writer.writerow(["epoch", "step", *history])
    for epoch in range(first, len(history.epoch_ends)):
        values = ("" if math.isnan(v[epoch]) else v[epoch] for v in history.values())
        writer.writerow([epoch + 1, history.epoch_ends[epoch], *values])
    return text.getvalue()


def read_history(path: str | os.PathLike[str]) -> History:
    """The history in a trainer's checkpoint, or the epochs in a CSV log."""
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "last.safetensors"
    with path.open("rb") as file:
        is_checkpoint = file.read(9)[7:] == b"\0{"
    if not is_checkpoint and path.suffix != ".safetensors":
        return _from_csv(path)
    arrays = checkpoint_file.read(path).arrays
    own = {
        k.removeprefix(_IN_CHECKPOINT): x for k, x in arrays.items() if k.startswith(_IN_CHECKPOINT)
    }
    if not own:
        raise FormatError(
            f"{path} holds only weights. A file has curves if a trainer was saved in it."
        )
    return History.from_arrays(own)


def is_same_run(one: History, other: History) -> bool:
    """Whether two histories begin with the same losses, so that one may continue the other."""
    by_step = bool(one.batch_sizes and other.batch_sizes)
    a, b = (dict(history.steps if by_step else history) for history in (one, other))
    name = next(iter(b), "")
    pairs = list(zip(a.get(name, []), b.get(name, []), strict=False))
    return bool(pairs) and all(x == y for x, y in pairs[:10])


def _from_csv(path: Path) -> History:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise FormatError(f"{path} is neither a checkpoint nor a CSV log in UTF-8.") from None
    first = next((line for line in lines if line.strip()), "")
    reader = csv.reader(lines, delimiter=max(",;\t", key=first.count))
    rows = [(reader.line_num, [c.strip() for c in row]) for row in reader if "".join(row).strip()]
    line, header = rows[0] if rows else (1, [])
    places = [name.lower() for name in header]
    if "epoch" not in places:
        raise FormatError(
            f"{path} is not a CSV log. Line {line} should be a header such as "
            f"epoch,step,loss, but is {','.join(header)[:60]!r}."
        )
    counts = {places.index(name) for name in ("epoch", "step") if name in places}
    columns = {n: name for n, name in enumerate(header) if name and n not in counts}
    columns = {n: name for n, name in columns.items() if not _is_text(rows[1:], n)}
    names = [name for name in columns.values() if not name.startswith("val_")]
    history = History(names, ["loss"] if "loss" in names else names[:1])
    for line, row in rows[1:]:
        if len(row) < len(header) or any(row[len(header) :]):
            raise FormatError(f"Line {line} of {path} has {len(row)} cells, not {len(header)}.")
        values = {name: _number(row[n], name, line, path) for n, name in columns.items()}
        end = len(history.epoch_ends) + 1.0
        if "step" in places:
            end = _number(row[places.index("step")], "step", line, path)
        if not (end.is_integer() and end > max([0, *history.epoch_ends[-1:]])):
            raise FormatError(f"In line {line} of {path}, the step is not a count above the last.")
        history.add_row(int(end), values)
    return history


def _is_text(rows: list[tuple[int, list[str]]], column: int) -> bool:
    """Whether a column holds words and no number, as a user's remarks do."""
    cells = [cell for _, row in rows for cell in row[column : column + 1] if cell]
    return bool(cells) and not any(re.fullmatch(r"(?i)[-+\d.,e ]+|nan|-?inf", c) for c in cells)


def _number(cell: str, name: str, line: int, path: Path) -> float:
    try:
        return float(cell or "nan")
    except ValueError:
        raise FormatError(
            f"In line {line} of {path}, {name} is {cell[:40]!r}, and not a number such as 0.25."
        ) from None
