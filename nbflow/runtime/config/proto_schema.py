"""The part of TensorFlow's `ConfigProto` that is about devices, as protobuf message classes.

Only the field numbers and types have to agree with TensorFlow's. The classes live in a pool of
their own, so they can be loaded beside it.
"""

from __future__ import annotations

import functools
from typing import Any

from nbflow.ir.errors import FormatError

_MESSAGES = {
    "VirtualDevices": [
        (1, "memory_limit_mb", "repeated float"),
        (2, "priority", "repeated int32"),
        (3, "device_ordinal", "repeated int32"),
    ],
    "Experimental": [
        (1, "virtual_devices", "repeated VirtualDevices"),
        (15, "num_virtual_devices_per_gpu", "int32"),
    ],
    "GPUOptions": [
        (1, "per_process_gpu_memory_fraction", "double"),
        (4, "allow_growth", "bool"),
        (5, "visible_device_list", "string"),
        (9, "experimental", "Experimental"),
    ],
    "DeviceCount": [(1, "key", "string"), (2, "value", "int32")],
    "ConfigProto": [
        (1, "device_count", "repeated DeviceCount"),  # on the wire, this is what a map is
        (2, "intra_op_parallelism_threads", "int32"),
        (5, "inter_op_parallelism_threads", "int32"),
        (6, "gpu_options", "GPUOptions"),
        (7, "allow_soft_placement", "bool"),
        (8, "log_device_placement", "bool"),
    ],
}


@functools.cache
def message_class(name: str) -> Any:
    """The class of one of the messages above."""
    from google.protobuf.message_factory import GetMessageClass

    return GetMessageClass(_pool().FindMessageTypeByName(f"nbflow.{name}"))


def parse(name: str, data: Any) -> Any:
    """The message in `data`, which is bytes or a message of TensorFlow's own."""
    from google.protobuf.message import DecodeError

    if hasattr(data, "SerializeToString"):
        data = data.SerializeToString()
    if not isinstance(data, bytes | bytearray | memoryview):
        raise FormatError(f"A {name} message is bytes, but this is a {type(data).__name__}.")
    try:
        return message_class(name).FromString(bytes(data))
    except DecodeError as error:
        raise FormatError(f"These bytes are not a {name} message: {error}") from None


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="config", package="nbflow", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, declaration in fields:
            *repeated, kind = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".nbflow.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
