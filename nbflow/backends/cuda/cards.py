"""Finding the GPUs of this machine."""

from __future__ import annotations

from typing import NamedTuple

from nbflow.ir.errors import DeviceError


class Card(NamedTuple):
    """One physical GPU."""

    number: int
    name: str
    memory_bytes: int
    most_urgent: int
    """Stream priorities run from this negative number up to 0. See `with_priority_range`."""
    multiprocessors: int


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
    try:
        found = [runtime.getDeviceProperties(n) for n in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CuPy finds no usable GPU ({error}).\nInstall the NVIDIA driver, so that nvidia-smi "
            'lists a card, and check CUDA_VISIBLE_DEVICES. Without a GPU, use backend="cpu".'
        ) from None
    return [
        Card(n, card["name"].decode(), card["totalGlobalMem"], -1, card["multiProcessorCount"])
        for n, card in enumerate(found)
    ]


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
