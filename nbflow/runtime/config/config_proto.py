"""Converting between `DeviceConfig` and TensorFlow's `ConfigProto`, by meaning."""

from __future__ import annotations

from typing import Any

from nbflow.ir.errors import DeviceError
from nbflow.ir.messages import warn
from nbflow.runtime.config import proto_schema as wire
from nbflow.runtime.config.virtual_devices import VirtualDevices


def read(data: bytes) -> dict[str, Any]:
    """The arguments of the `DeviceConfig` that means the same."""
    message = wire.parse("ConfigProto", data)
    options = message.gpu_options
    counts = {entry.key: entry.value for entry in message.device_count}
    if dropped := _unused(message, counts):
        warn(f"nbflow has no use for these parts of the ConfigProto: {', '.join(dropped)}.")
    return {
        "gpus": [VirtualDevices.from_bytes(each) for each in options.experimental.virtual_devices],
        "visible_gpus": _card_numbers(options.visible_device_list),
        "threads": max(message.intra_op_parallelism_threads, 0) or None,
        "soft_placement": message.allow_soft_placement,
        "memory_fraction": options.per_process_gpu_memory_fraction or None,
        "devices_per_gpu": options.experimental.num_virtual_devices_per_gpu or None,
        "cpu_count": counts.get("CPU"),
        "gpu_count": counts.get("GPU"),
    }


def write(settings: dict[str, Any]) -> bytes:
    """The serialised `ConfigProto` that comes closest to a `DeviceConfig`'s arguments."""
    cpu = settings["cpu"] or VirtualDevices()
    lost = {
        "the memory limits of CPU devices": cpu.memory_limit_mb,
        "the priorities of CPU devices": cpu.priority,
        "the ordinals of CPU devices": cpu.device_ordinal,
        "gpu_shares": any(settings["gpu_shares"]),
    }
    if dropped := [what for what, present in lost.items() if present]:
        warn(f"A ConfigProto cannot hold these, so they are dropped: {', '.join(dropped)}.")
    message = wire.message_class("ConfigProto")(
        intra_op_parallelism_threads=settings["threads"],
        allow_soft_placement=settings["soft_placement"],
    )
    counts = {  # in a ConfigProto, an empty list of cards means all
        "CPU": len(cpu.memory_limit_mb) or settings["cpu_count"],
        "GPU": 0 if settings["visible_gpus"] == () else settings["gpu_count"],
    }
    for kind, count in counts.items():
        if count is not None:
            message.device_count.add(key=kind, value=count)
    options = message.gpu_options
    if settings["visible_gpus"]:
        options.visible_device_list = ",".join(map(str, settings["visible_gpus"]))
    if settings["memory_fraction"]:
        options.per_process_gpu_memory_fraction = settings["memory_fraction"]
    if settings["devices_per_gpu"]:
        options.experimental.num_virtual_devices_per_gpu = settings["devices_per_gpu"]
    for entry in settings["gpus"]:
        options.experimental.virtual_devices.add().MergeFromString(entry.to_bytes())
    return bytes(message.SerializeToString(deterministic=True))


def _card_numbers(listed: str) -> list[int] | None:
    try:
        return [int(number) for number in listed.split(",")] if listed else None
    except ValueError:
        raise DeviceError(
            f'Visible cards must be integers, as in "0,1", but visible_device_list is {listed!r}.'
        ) from None


def _unused(message: Any, counts: dict[str, int]) -> list[str]:
    """`allow_growth` is not among them: a limit is always a cap, and never a reservation."""
    from google.protobuf.unknown_fields import UnknownFieldSet

    names = ("inter_op_parallelism_threads", "log_device_placement")
    unused = [name for name in names if getattr(message, name)]
    unused += [f"device_count[{kind!r}]" for kind in counts if kind not in ("CPU", "GPU")]
    options = message.gpu_options
    parts = {"ConfigProto": message, "gpu_options": options, "experimental": options.experimental}
    for name, part in parts.items():
        numbers = sorted({field.field_number for field in UnknownFieldSet(part)})
        unused += [f"field {number} of {name}" for number in numbers]
    return unused
