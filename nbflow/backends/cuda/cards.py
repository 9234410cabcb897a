"""Finding the GPUs of this machine."""

from __future__ import annotations

import importlib.metadata
from typing import Any, NamedTuple

from nbflow.ir.errors import DeviceError

_OLDEST_DRIVER = 12040
"""Loops and branches are conditional nodes of CUDA graphs."""

_OLDEST_ARCHITECTURE = 70
"""Kernels take their arguments as `__grid_constant__`."""

_INSUFFICIENT_DRIVER = 35


class UnusableCardError(DeviceError):
    """There is a GPU, but it cannot be used as things are. The message is one line."""


class Card(NamedTuple):
    """One physical GPU."""

    number: int
    name: str
    memory_bytes: int
    most_urgent: int
    """Stream priorities run from this negative number up to 0. See `with_priority_range`."""
    multiprocessors: int
    capability: tuple[int, int] = (9, 0)
    problem: str = ""
    """Why no code can be made for it, and what to do, if that is so."""


def find_cards() -> list[Card]:
    """The machine's GPUs, or an error that says what to install. Opens no CUDA context."""
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        raise DeviceError(
            f"The gpu back end needs CuPy, which cannot be imported ({error}).\nOn a machine with "
            'an NVIDIA GPU, run pip install ".[cuda13]" in your clone of nbflow, or ".[cuda12]" if '
            'nvidia-smi shows CUDA 12. Without a GPU, use backend="cpu".'
        ) from None
    driver = 0
    try:
        driver = runtime.driverGetVersion()
        found = [runtime.getDeviceProperties(n) for n in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        if driver and error.status == _INSUFFICIENT_DRIVER:
            raise _old_driver(driver, "the installed CuPy") from None
        raise DeviceError(
            f"CuPy finds no usable GPU ({error}).\nInstall the NVIDIA driver, so that nvidia-smi "
            'lists a card, and check CUDA_VISIBLE_DEVICES. Without a GPU, use backend="cpu".'
        ) from None
    if driver < _OLDEST_DRIVER:
        raise _old_driver(driver, "nbflow")
    known = _architectures(driver, runtime.runtimeGetVersion())
    cards = [_card(number, properties, known) for number, properties in enumerate(found)]
    if all(card.problem for card in cards):
        raise UnusableCardError(cards[0].problem)
    return cards


def show_version(cuda: int) -> str:
    """A version of CUDA as people write it: 12040 is "12.4"."""
    return f"{cuda // 1000}.{cuda % 1000 // 10}"


def _install(major: int) -> str:
    """The two extras cannot share an environment, and pip does not remove the other."""
    return f'pip install ".[cuda{major}]" in your clone of nbflow, in a new environment'


def _old_driver(driver: int, for_what: str) -> UnusableCardError:
    remedy = f"Update the driver to one for CUDA {show_version(_OLDEST_DRIVER)} or later"
    if driver >= _OLDEST_DRIVER:
        remedy = f"Update the driver, or run {_install(12)}"
    return UnusableCardError(
        f"The NVIDIA driver is for CUDA {show_version(driver)}, too old for {for_what}. {remedy}."
    )


def _architectures(driver: int, cupy: int) -> list[int]:
    """What the installed compiler makes code for, such as 75, if the driver can load its code."""
    try:
        from cuda.bindings import nvrtc

        importlib.metadata.version("nvmath-python")  # importing it takes long
        major, known = nvrtc.nvrtcVersion()[1], nvrtc.nvrtcGetSupportedArchs()[1]
    except (ImportError, RuntimeError) as error:  # the second, if NVRTC's library is missing
        reason = str(error).partition("\n")[0]
        raise UnusableCardError(
            f"There is a GPU, but a package that it needs is missing ({reason}). Run pip install "
            f'".[cuda{cupy // 1000}]" in your clone of nbflow.'
        ) from None
    if major > driver // 1000:
        raise _old_driver(driver, f"the installed NVRTC {major}")
    return list(known)


def _card(number: int, properties: dict[str, Any], known: list[int]) -> Card:
    name, major, minor = properties["name"].decode(), properties["major"], properties["minor"]
    architecture = 10 * major + minor
    if architecture < _OLDEST_ARCHITECTURE:
        problem = f"but nbflow needs {_OLDEST_ARCHITECTURE / 10} or more."
    elif architecture < min(known):
        problem = f"which CUDA 13 has dropped. Run {_install(12)}."
    elif architecture not in known:
        problem = f"which is newer than the installed NVRTC. Run {_install(13)}."
    else:
        problem = ""
    return Card(
        number,
        name,
        properties["totalGlobalMem"],
        -1,
        properties["multiProcessorCount"],
        (major, minor),
        problem and f"The {name} has compute capability {major}.{minor}, {problem}",
    )


def with_priority_range(card: Card) -> Card:
    """`card` with its whole range in place of the -1 that every card has. Opens its context."""
    import cupy
    from cuda.bindings import driver

    with cupy.cuda.Device(card.number):
        cupy.cuda.runtime.free(0)  # makes the context current
        failed, _, most_urgent = driver.cuCtxGetStreamPriorityRange()
    if failed != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"Card {card.number} does not tell its priorities: {failed.name}.")
    return card._replace(most_urgent=most_urgent)


def free_bytes(card: Card) -> int:
    """The memory that no process is using. Opens the card's context."""
    import cupy

    return int(cupy.cuda.Device(card.number).mem_info[0])
