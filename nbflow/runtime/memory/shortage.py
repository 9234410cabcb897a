"""Out-of-memory messages: what does not fit its device, and what batch size would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from nbflow.compiler.plan import Plan
from nbflow.ir import dims
from nbflow.ir.errors import DeviceError, NbflowError, OutOfMemoryError
from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.eviction import Needs, too_small
from nbflow.support.units import show_bytes

_LISTED = 5


class LimitError(DeviceError, OutOfMemoryError):
    """A new configuration is too small for what is on the devices."""


def shortage(what: str, device: Device, nbytes: int, values: Iterable[Value], remedy: str) -> str:
    """The message for `what`, which needs `nbytes` more on `device`, mostly for `values`."""
    spec, room = device.spec, device.room
    bound = f"Its limit is {show_bytes(device.memory_limit_bytes)}"
    live = device.live_bytes
    bound += f", and variables and put data take {show_bytes(live)}." if live else "."
    if spec.cap:
        bound += f" {device.cap_in_words()}"
    elif spec.card and room < device.memory_limit_bytes - device.live_bytes:
        bound += " The rest of the card is in use by others."
    if nbytes > room:
        problem = f"which has {show_bytes(room)} left"
    else:
        problem = "but the memory that it shares with others has run out"
    headline = f"{what} needs {show_bytes(nbytes)} on {device.name}, {problem}."
    return "\n".join(filter(None, [headline, bound, _largest(values), remedy]))


def tensors_on(plan: Plan, device: Device) -> list[Value]:
    """What a plan keeps in the memory of a device."""
    arena = plan.arenas.get(device.name)
    buffers = [*(arena.offsets if arena else ()), *plan.variables.values()]
    return [b.value for b in buffers if b.device == device.name and b.value is not None]


def smaller_batch(
    fed: Sequence[Value],
    sizes: Mapping[str, int],
    needs: Needs,
    needs_at: Callable[[dict[str, int]], Needs],
) -> str:
    """Advice with a batch size at which the step has been planned and found to fit, if any does.

    `needs` are those at `sizes`. Each other size costs a plan, so the search starts from a guess.
    """
    leading = [x.shape[0] for x in fed if x.ndim]
    names = [dim.symbol for dim in leading if not isinstance(dim, int) and dim.symbol]
    otherwise = "Raise the limit with configure, or move a part of the graph to another device."
    if not names:
        return otherwise
    batch = sizes["batch"] if "batch" in names else max(sizes[name] for name in names)

    def needs_if_fitting(size: int) -> Needs | None:
        try:
            found = needs_at({**sizes, **{name: size for name in names if sizes[name] == batch}})
        except NbflowError:  # the graph does not allow that size
            return None
        return None if too_small(found) else found

    if (least := needs_if_fitting(1)) is None:
        return f"A smaller batch would not be enough. {otherwise}"
    guess = int(0.95 * batch * _share_that_fits(least, needs))
    fitting, failing, guesses = 1, batch, [guess, guess + guess // 8, guess * 3 // 4]
    while failing - fitting > max(1, fitting // 8):
        middle = max(fitting + 1, int((fitting * failing) ** 0.5))
        middle = next((size for size in guesses if fitting < size < failing), middle)
        too_large = needs_if_fitting(middle) is None
        fitting, failing = (fitting, middle) if too_large else (middle, failing)
    return f"A batch size of {fitting} would fit, instead of {batch}. Or raise the limit."


def _share_that_fits(least: Needs, most: Needs) -> float:
    """How far from `least` towards `most` the devices have room, if needs grow in a line."""
    spans = ((device, least.get(device, 0), high) for device, high in most.items())
    return min(((d.room - low) / (high - low) for d, low, high in spans if high > low), default=0)


def _largest(values: Iterable[Value]) -> str:
    def nbytes(value: Value) -> int:
        return int(dims.count(value.shape)) * value.dtype.itemsize

    rows = [
        (show_bytes(nbytes(x)), f"{_title(x)} {dims.show(x.shape)}", x.node.origin)
        for x in sorted(dict.fromkeys(values), key=nbytes, reverse=True)[:_LISTED]
    ]
    width = max((len(name) for _, name, _ in rows), default=0)
    lines = [f"  {size:>9}  {name:<{width}}  {origin}" for size, name, origin in rows]
    return "\n".join(["The largest tensors:", *lines]) if lines else ""


def _title(value: Value) -> str:
    role = value.node.origin.role
    return name_of(value) if role == "forward" or value.label else f"a part of the {role}"
