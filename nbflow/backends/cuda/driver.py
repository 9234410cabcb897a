"""The CUDA driver's streams and modules, as objects that clean up after themselves."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from nbflow.backends.cuda.cards import show_version
from nbflow.ir.errors import DeviceError

_OLDEST_FOR_SHARES = 12050
"""The first driver that can make a stream in a green context."""


def checked(returned: tuple[Any, ...]) -> Any:
    """What a driver call gave beside its status: nothing, one thing, or a tuple."""
    if status := returned[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("The GPU has no memory left.")
        raise DeviceError(
            f"The CUDA driver failed with {status.name}: {cu.cuGetErrorString(status)[1].decode()}."
        )
    return returned[1] if len(returned) == 2 else returned[1:]


def owned_by(owner: object, destroy: Callable[[Any], object], handle: Any) -> Any:
    """`handle`, which is destroyed when `owner` goes. At exit the driver does that itself."""
    weakref.finalize(owner, destroy, handle).atexit = False
    return handle


class Context:
    """A card, or a part of its multiprocessors. In a `with` block, driver calls go to it."""

    def __init__(self, card: int, part: tuple[float, float] | None) -> None:
        checked(cu.cuInit(0))
        device = checked(cu.cuDeviceGet(card))
        self.architecture = 10 * _capability(device, "MAJOR") + _capability(device, "MINOR")
        # The primary context is the one that CuPy and PyTorch use, so memory is shared with them.
        self._primary = self.handle = checked(cu.cuDevicePrimaryCtxRetain(device))
        self._green = None
        if part is not None:
            self._green = owned_by(self, cu.cuGreenCtxDestroy, _green_context(device, *part))
            self.handle = checked(cu.cuCtxFromGreenCtx(self._green))

    def __enter__(self) -> None:
        cu.cuCtxPushCurrent(self._primary)

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()

    def stream(self, priority: int) -> Any:
        """A new stream that does not wait for the default one."""
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        with self:
            if self._green is None:
                stream = checked(cu.cuStreamCreateWithPriority(flags, priority))
            else:
                stream = checked(cu.cuGreenCtxStreamCreate(self._green, flags, priority))
        return owned_by(self, cu.cuStreamDestroy, stream)  # finalisers run newest first


def _capability(device: Any, part: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}")
    return checked(cu.cuDeviceGetAttribute(attribute, device))


def _green_context(device: Any, start: float, stop: float) -> Any:
    """A context on a run of the card's multiprocessors, cut in the smallest groups it allows."""
    if (driver := checked(cu.cuDriverGetVersion())) < _OLDEST_FOR_SHARES:
        raise DeviceError(
            f"A GPU share needs a driver for CUDA {show_version(_OLDEST_FOR_SHARES)} or later, "
            f"but this is for {show_version(driver)}. Update it, or use priorities instead."
        )
    try:
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = checked(cu.cuDeviceGetDevResource(device, kind))
        groups, count, _ = checked(cu.cuDevSmResourceSplitByCount(whole.sm.smCount, whole, 0, 1))
    except (DeviceError, RuntimeError) as error:
        raise DeviceError(
            f"A share of a GPU needs green contexts, which this card lacks ({error})\n"
            "Use priorities instead."
        ) from None
    own = groups[math.floor(start * count + 0.5) : math.floor(stop * count + 0.5)]
    if not own:
        raise DeviceError(
            f"A share of {stop - start:.3g} is too small: this card can be shared out only in "
            f"{count} parts. Ask for at least {1 / count:.3g}."
        )
    description = checked(cu.cuDevResourceGenerateDesc(own, len(own)))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return checked(cu.cuGreenCtxCreate(description, device, flags))


class Library:
    """Machine code that has been loaded, and its entry points by name."""

    def __init__(self, cubin: bytes, names: list[str]) -> None:
        loaded = checked(cu.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
        owned_by(self, cu.cuLibraryUnload, loaded)
        self.kernels = {n: checked(cu.cuLibraryGetKernel(loaded, n.encode())) for n in names}
