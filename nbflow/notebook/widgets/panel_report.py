"""The device panel's report of the set-up in force: memory bars, and code to paste."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence

import psutil

from nbflow.backends.cuda.cards import Card, free_bytes
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.session import Session
from nbflow.support.units import show_bytes
from nbflow.viz import palette

_LIVE, _CACHED, _OUTSIDE = palette.SKY, palette.ORANGE, palette.LINE
_BAR = 120
_CELL = "text-align:left;padding:2px 12px 2px 0;line-height:20px;white-space:nowrap"


def as_code(session: Session, name: str) -> str:
    """A statement that gives the session called `name` this set-up."""
    config = f"nf.{session.config!r}".replace("VirtualDevices(", "nf.VirtualDevices(")
    config = config.replace("'", '"')
    settings = [
        f'backend="{session.backend}"',
        f"config={config}",
        f'precision="{session.precision}"',
    ]
    return f"{name}.configure(\n" + "".join(f"    {setting},\n" for setting in settings) + ")"


def as_text(session: Session) -> str:
    """The set-up as text, with only what was asked for: the same on every machine."""
    lines = [f"Devices of the {session.backend} back end:"]
    for device in session.devices:
        limit = show_bytes(device.memory_limit_bytes) if device.spec.limited else "no limit"
        limit = "the rest" if device.spec.rest else limit
        lines.append(f"  {device.name}  {limit}, priority {device.priority}")
    return "\n".join(lines)


def as_html(session: Session, name: str) -> str:
    devices, setup = session.devices, session.setup
    rows = "".join(
        f'<tr style="background-color:transparent">{"".join(map(_cell, row))}</tr>'
        for card in dict.fromkeys(device.spec.card for device in devices)
        for row in _rows(card, [d for d in devices if d.spec.card == card], setup.host.memory_bytes)
    )
    threads = f"{setup.threads} thread{'s' * (setup.threads > 1)}"
    precision = f"float32, for want of {setup.precision}" if setup.lacks else setup.precision
    return (
        f'<div style="line-height:24px"><b>In force:</b> the {session.backend} back end, {threads}'
        f', {precision}</div><div style="overflow-x:auto">'
        f'<table style="margin:0;border-collapse:collapse;font-size:13px">{rows}</table></div>'
        '<div style="line-height:24px;margin-top:6px">To get this set-up from Run All, paste:</div>'
        '<pre style="margin:0;padding:6px 10px;line-height:17px;white-space:pre-wrap;'
        'font-size:12px;background-color:rgba(128,128,128,0.12)">'
        f"{html.escape(as_code(session, name))}</pre>"
    )


def _rows(card: Card | None, devices: Sequence[Device], host_bytes: int) -> Iterator[list[str]]:
    for device in devices:
        live, cached, limit = device.live_bytes, device.cached_bytes, device.memory_limit_bytes
        yield [
            f"<b>{device.name}</b>",
            _bar([(live, _LIVE), (cached, _CACHED)], limit),
            _wrapping(_amount(live, "live", _LIVE), _amount(cached, "cached", _CACHED)),
            f"{'limit' if device.spec.limited else 'of'} {show_bytes(limit)}",
            f"priority {device.priority}" * bool(device.priority),
        ]
    total = card.memory_bytes if card else host_bytes
    used = total - free_bytes(card) if card else psutil.Process().memory_info().rss
    outside = max(0, used - sum(device.charged_bytes for device in devices))
    yield [
        f"card {card.number}" if card else "process",
        _bar([(outside, _OUTSIDE)], total),
        _wrapping(_amount(outside, "", _OUTSIDE), "outside the pools"),
        f"of {show_bytes(total)}",
        "",
    ]


def _cell(content: str) -> str:
    return f'<td style="{_CELL}">{content}</td>'


def _wrapping(*parts: str) -> str:
    """Parts between which a line may break, so that a narrow cell has room for the limits."""
    whole = (f'<span style="white-space:nowrap">{part}</span>' for part in parts)
    return f'<div style="white-space:normal">{" ".join(whole)}</div>'


def _amount(nbytes: int, what: str, colour: str) -> str:
    return f'<span style="color:{colour}">&#9632;</span> {show_bytes(nbytes)} {what}'


def _bar(parts: Sequence[tuple[int, str]], total: int) -> str:
    filled = "".join(
        f'<div style="float:left;height:12px;background-color:{colour};'
        f'width:{max(1, int((_BAR - 1) * nbytes / total))}px"></div>'
        for nbytes, colour in parts
        if nbytes
    )
    return (
        f'<div style="width:{_BAR}px;height:12px;overflow:hidden;'
        f'background-color:rgba(128,128,128,0.2)">{filled}</div>'
    )
