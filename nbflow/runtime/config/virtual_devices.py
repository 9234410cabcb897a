"""`VirtualDevices`: how one card, or the CPU, is split. It is TensorFlow's message of that name."""

from __future__ import annotations

import io
import numbers
from collections.abc import Iterable
from typing import IO, Any, Final, Literal

import numpy as np

from nbflow.ir.errors import DeviceError, FormatError
from nbflow.runtime.config import proto_schema as wire

_FIELDS = ("memory_limit_mb", "priority", "device_ordinal")

_LONGEST_MESSAGE = 1 << 20

REST: Final = "rest"
Limit = float | Literal["rest"]


class VirtualDevices:
    """One virtual device for each limit, in MiB; no limits mean one device with all the memory.

    Devices whose limit is "rest" get equal parts of what the others leave, on whatever machine.
    A lower `priority` is more urgent. `device_ordinal` is a key that sorts the devices before they
    are numbered. The message holds whatever the wire can hold, and `DeviceConfig` validates it.

    >>> nf.VirtualDevices(memory_limit_mb=[512, 512], priority=[0, -1]).priority
    (0, -1)
    """

    __slots__ = ("_message", "_rests")

    def __init__(
        self,
        memory_limit_mb: Iterable[Limit] | Limit = (),
        priority: Iterable[int] | int = (),
        device_ordinal: Iterable[int] | int = (),
    ) -> None:
        self._message = wire.message_class("VirtualDevices")()
        for name, given in zip(_FIELDS, (memory_limit_mb, priority, device_ordinal), strict=True):
            self._set(name, given)

    def _set(self, name: str, given: Any) -> None:
        listed = np.iterable(given) and not isinstance(given, str | bytes)
        values = list(given) if listed else [given]
        if name == "memory_limit_mb":  # the wire has only numbers, so "rest" is kept beside it
            self._rests = frozenset(
                at for at, value in enumerate(values) if isinstance(value, str) and value == REST
            )
            values = [0 if at in self._rests else value for at, value in enumerate(values)]
        _fill(self._message, name, values)

    @property
    def memory_limit_mb(self) -> tuple[Limit, ...]:
        """The limits, rounded to float32 as on the wire."""
        limits = enumerate(self._message.memory_limit_mb)
        return tuple(REST if at in self._rests else limit for at, limit in limits)

    @property
    def priority(self) -> tuple[int, ...]:
        return tuple(self._message.priority)

    @property
    def device_ordinal(self) -> tuple[int, ...]:
        return tuple(self._message.device_ordinal)

    def replace(self, **changes: Any) -> VirtualDevices:
        """A copy with other values in some fields. Fields unknown to nbflow are kept."""
        copy = self._from_state(*self._state())
        for name, given in changes.items():
            if name not in _FIELDS:
                raise TypeError(f"VirtualDevices has no field {name}, only {', '.join(_FIELDS)}.")
            copy._set(name, given)
        return copy

    def _state(self) -> tuple[bytes, frozenset[int]]:
        return bytes(self._message.SerializeToString(deterministic=True)), self._rests

    @classmethod
    def _from_state(cls, data: bytes, rests: frozenset[int]) -> VirtualDevices:
        restored = cls.from_bytes(data)
        restored._rests = rests
        return restored

    def _for_the_wire(self) -> Any:
        if self._rests:
            raise FormatError(
                f'TensorFlow\'s formats hold only numbers, but {self!r} has "rest". '
                "Give that device a limit in MiB."
            )
        return self._message

    def to_bytes(self) -> bytes:
        """The binary wire format."""
        return bytes(self._for_the_wire().SerializeToString(deterministic=True))

    @classmethod
    def from_bytes(cls, data: bytes) -> VirtualDevices:
        """Read the binary wire format."""
        parsed = cls()
        parsed._message = wire.parse("VirtualDevices", data)
        return parsed

    def to_text(self) -> str:
        """The protobuf text format, on one line."""
        from google.protobuf import text_format

        return str(text_format.MessageToString(self._for_the_wire(), as_one_line=True))

    @classmethod
    def from_text(cls, text: str) -> VirtualDevices:
        """Read the protobuf text format, such as "memory_limit_mb: [512, 512]"."""
        from google.protobuf import text_format

        parsed = cls()
        try:
            text_format.Parse(text.removeprefix("\ufeff"), parsed._message)
        except (text_format.ParseError, ValueError) as error:
            raise FormatError(f"This text is not a VirtualDevices message: {error}") from None
        return parsed

    def write_delimited(self, file: IO[bytes]) -> None:
        """Append the length and then the message to a binary file."""
        from google.protobuf import proto

        framed = io.BytesIO()
        proto.serialize_length_prefixed(self._for_the_wire(), framed)
        file.write(framed.getvalue())

    @classmethod
    def read_delimited(cls, file: IO[bytes]) -> VirtualDevices | None:
        """The next message of a binary file, or `None` at its end."""
        from google.protobuf import message, proto

        parsed = cls()
        try:
            parsed._message = proto.parse_length_prefixed(type(parsed._message), _Reader(file))
        except (message.DecodeError, ValueError) as error:
            raise FormatError(f"This is not a stream of VirtualDevices messages: {error}") from None
        return None if parsed._message is None else parsed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VirtualDevices) and self._state() == other._state()

    def __hash__(self) -> int:
        return hash(self._state())

    def __reduce__(self) -> tuple[Any, ...]:
        if self._rests:
            return self._from_state, self._state()
        return self.from_bytes, (self.to_bytes(),)  # a sweep's file names hash this form

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in _FIELDS}
        fields["memory_limit_mb"] = [_shortest(limit) for limit in self.memory_limit_mb]
        listed = (f"{name}={list(values)}" for name, values in fields.items() if values)
        return f"VirtualDevices({', '.join(listed)})"


class _Reader:
    """Reads all that is asked for, also from a pipe, but trusts no length to be allocated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        if size > _LONGEST_MESSAGE:
            raise ValueError(f"a message claims {size} bytes, and the most is {_LONGEST_MESSAGE}.")
        data = b""
        while len(data) < size and (more := self._file.read(size - len(data))):
            if isinstance(more, str):
                raise ValueError('the file is open as text. Open it with mode "rb".')
            data += more
        return data


def _fill(message: Any, name: str, values: list[Any]) -> None:
    kind, convert, expected = (
        (numbers.Real, float, '"rest" or numbers of MiB')
        if name == "memory_limit_mb"
        else (numbers.Integral, int, "whole numbers of 32 bits")
    )
    for value in values:
        number = isinstance(value, kind) and not isinstance(value, bool)
        if not number or (convert is int and not -(2**31) <= value < 2**31):
            raise DeviceError(f"{name} holds {expected}, but was given {value!r}.")
    getattr(message, name)[:] = map(convert, values)


def _shortest(limit: Limit) -> Limit:
    """The shortest number that rounds to the same float32."""
    if limit == REST:
        return limit
    return int(limit) if limit.is_integer() else float(str(np.float32(limit)))
