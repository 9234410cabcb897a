"""A profile as a picture: one lane for each device, with its kernels and its memory."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence

from nbflow.compiler.tasks import LibraryCall, Transfer
from nbflow.runtime.profile import Event, Profile, Row
from nbflow.support.units import show_bytes, show_seconds
from nbflow.viz import markup, palette

_WIDTH, _LEFT, _RIGHT, _TOP = 860, 84, 16, 48
_BAR, _MEMORY, _LANE = 24, 14, 52
_LETTER = 6.0
_LISTED = 6
_IN_USE = "memory in use"
_CODE = "text-align:left;font-family:monospace;white-space:normal;overflow-wrap:anywhere"
_COLOURS = {
    "forward": (palette.BLUE_FILL, palette.BLUE),
    "gradient": (palette.ORANGE_FILL, palette.ORANGE),
    "update": (palette.GREEN_FILL, palette.GREEN),
    "transfer": (palette.PURPLE_FILL, palette.PURPLE),
    _IN_USE: (palette.GRID, palette.GRID),
}


def profile_html(profile: Profile) -> str:
    """The timeline, and below it the slowest lines."""
    if not profile.events:
        return "<i>This step has nothing to run.</i>"
    return markup.embed(timeline_svg(profile), repr(profile)) + _table(profile.by_line())


def timeline_svg(profile: Profile) -> str:
    scale = (_WIDTH - _LEFT - _RIGHT) / profile.seconds
    bottom = _TOP + _LANE * len(profile.devices)
    parts = [f'<rect width="{_WIDTH}" height="{bottom + 20}" fill="{palette.PAPER}"/>']
    parts += [*_legend(profile), *_axis(profile.seconds, scale, bottom)]
    for number, device in enumerate(profile.devices):
        events = [event for event in profile.events if event.device == device]
        parts += _lane(device, events, scale, _TOP + _LANE * number)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 20}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 20}" font-family="{palette.FONT}" font-size="11">'
        f"{''.join(parts)}</svg>"
    )


def _kind(event: Event) -> str:
    return "transfer" if isinstance(event.task, Transfer) else event.origin.role


def _legend(profile: Profile) -> Iterator[str]:
    """Two short rows at the left, which stay in sight where a narrow cell scrolls the rest."""
    yield _text(4, 34, show_seconds(profile.seconds), palette.INK, 'font-weight="bold"')
    present = set(map(_kind, profile.events))
    for x, y, kinds in (4.0, 7, [k for k in _COLOURS if k in present]), (_LEFT, 25, [_IN_USE]):
        for kind in kinds:
            yield _box(x, y, 11, 11, kind)
            yield _text(x + 16, y + 9, kind, palette.MUTED)
            x += 28 + _LETTER * len(kind)


def _axis(seconds: float, scale: float, bottom: int) -> Iterator[str]:
    decade = 10.0 ** math.floor(math.log10(seconds / 8))
    step = next(n * decade for n in (1, 2, 5, 10) if seconds / (n * decade) <= 8)
    for tick in (n * step for n in range(int(seconds / step) + 1)):
        x = _LEFT + tick * scale
        yield f'<path d="M{x:.1f} {_TOP - 4}V{bottom}" stroke="{palette.GRID}"/>'
        label = show_seconds(tick) if tick else "0"
        yield _text(min(x, _WIDTH - 24), bottom + 14, label, palette.MUTED, 'text-anchor="middle"')


def _lane(device: str, events: Sequence[Event], scale: float, top: int) -> Iterator[str]:
    peak = max((event.live_bytes for event in events), default=0)
    floor = top + _BAR + 3 + _MEMORY
    yield _text(4, top + 16, device, palette.INK, 'font-weight="bold"')
    yield _text(4, floor - 2, show_bytes(peak), palette.MUTED)
    if peak:
        steps = "".join(
            f"H{_LEFT + event.start * scale:.1f}V{floor - _MEMORY * event.live_bytes / peak:.1f}"
            for event in events
        )
        outline = f"M{_LEFT} {floor}{steps}H{_LEFT + events[-1].end * scale:.1f}V{floor}Z"
        yield f'<path d="{outline}" fill="{palette.GRID}"/>'
    drawn = 0.0
    for event in events:
        x, width = _LEFT + event.start * scale, (event.end - event.start) * scale
        if x + width < drawn + 1:  # thousands of kernels would share each pixel
            continue
        drawn, letters = x + width, int((width - 6) / _LETTER)
        facts = f"{show_seconds(event.end - event.start)}, wrote {show_bytes(event.nbytes)}"
        task, name = event.task, event.name
        if isinstance(task, LibraryCall):
            name = f"{task.function.library}: {name}"
        tip = "\n".join(map(_escaped, dict.fromkeys([name, facts, event.line])))
        yield f"<g><title>{tip}</title>{_box(x, top, max(width, 1), _BAR, _kind(event))}"
        if letters >= 4:
            yield _text(x + 4, top + 16, markup.printable(name, letters), palette.INK)
        yield "</g>"


def _table(rows: Sequence[Row]) -> str:
    total = sum(row.seconds for row in rows)
    body = "".join(
        f'<tr style="white-space:nowrap"><td>{show_seconds(row.seconds)}</td>'
        f'<td>{row.seconds / total:.0%}</td><td>{show_bytes(row.nbytes)}</td><td style="{_CODE}">'
        f"{_escaped(row.name)}</td></tr>"
        for row in rows[:_LISTED]
    )
    return (
        '<table class="mathjax_ignore" style="margin-left:0"><thead><tr><th>time</th><th>share</th>'
        f'<th>written</th><th style="text-align:left">line</th></tr></thead>{body}</table>'
    )


def _box(x: float, y: float, width: float, height: float, kind: str) -> str:
    fill, stroke = _COLOURS[kind]
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}" '
        f'stroke="{stroke}"/>'
    )


def _text(x: float, y: float, text: str, colour: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{colour}" {more}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    return html.escape(markup.printable(text, 140))
