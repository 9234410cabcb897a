"""`nf.scope` and `nf.device`: `with` blocks that name and place the nodes built inside them."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager

from nbflow.ir import origin
from nbflow.ir.errors import DeviceError

_DEVICE = re.compile(r"/?(?:device:)?(cpu|gpu)(?::(\d+))?", re.IGNORECASE)


def scope(name: str) -> AbstractContextManager[None]:
    """Group the nodes built in this block under `name`. Scopes nest.

    >>> with nf.scope("encoder"):
    ...     w = nf.variable(1.0, name="w")
    >>> w.name
    'encoder/w'
    """
    return origin.within(scope=(*origin.context().scope, origin.Scope(str(name))))


def device(name: str | None) -> AbstractContextManager[None]:
    """Run the nodes built in this block on a device such as "gpu:1"; `None` lifts a placement.

    >>> with nf.device("cpu:0"):
    ...     y = nf.ones(2) + 1
    >>> nf.run(y).tolist()
    [2.0, 2.0]
    """
    return origin.within(device=None if name is None else device_name(name))


def device_name(name: str) -> str:
    """The standard form, such as "gpu:0", of "gpu", "/gpu:0" or "/device:GPU:0"."""
    match = _DEVICE.fullmatch(str(name).strip())
    if not match:
        raise DeviceError(f'{name!r} is not a device name. Write it like "cpu:0" or "gpu:1".')
    return f"{match[1].lower()}:{int(match[2] or 0)}"
