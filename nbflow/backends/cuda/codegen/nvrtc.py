"""From launches to machine code. This needs no GPU."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from nbflow.backends import code_cache
from nbflow.backends.cuda.codegen.launches import Grid
from nbflow.ir.errors import DeviceError

_TURN_CHARACTERS = 1_500
"""NVRTC parses one module at a time, so each starts later than the last, by the time of so much."""

_MOST_MODULES = 16


class Module(NamedTuple):
    """Machine code, and the entry points in it."""

    cubin: bytes
    names: list[str]


def build(
    grids: Iterable[Grid], architecture: int, exact: bool = True, cores: int = 2
) -> list[Module]:
    """Compile for a compute capability such as 90 on so many cores, or read the disk cache.

    Unless `exact`, a float32 quotient or root may be off by two units in its last place.
    """
    shares = _shares(list({grid.name: grid for grid in grids}.values()), min(cores, _MOST_MODULES))

    def one(share: list[Grid]) -> Module:
        return Module(_cubin(source_of(share), architecture, exact), [grid.name for grid in share])

    with ThreadPoolExecutor(_MOST_MODULES, "nbflow-nvrtc") as threads:
        return list(threads.map(one, shares))


def _shares(grids: list[Grid], most: int) -> list[list[Grid]]:
    """At most so many modules, which are ready at about the same time."""

    def effort(grid: Grid) -> int:
        used = {routine.callee or routine.name: routine.template for routine in grid.routines}
        return len(_generated([grid])) + sum(template.effort for template in used.values())

    shares: list[list[Grid]] = [[] for _ in range(most)]
    totals = [turn * _TURN_CHARACTERS for turn in range(most)]
    for grid in sorted(grids, key=effort, reverse=True):
        lightest = totals.index(min(totals))
        shares[lightest].append(grid)
        totals[lightest] += effort(grid)
    return [share for share in shares if share]


def source_of(grids: list[Grid]) -> str:
    """A whole module."""
    needed = {routine.template.header for grid in grids for routine in grid.routines} - {""}
    return "".join(map(_header, ["prelude", *sorted(needed)])) + _generated(grids)


def _generated(grids: list[Grid]) -> str:
    routines = dict.fromkeys(routine.source for grid in grids for routine in grid.routines)
    return "\n".join([*routines, *dict.fromkeys(grid.source for grid in grids)])


@functools.cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cuh").read_text("utf-8")


def _cubin(source: str, architecture: int, exact: bool) -> bytes:
    version = _checked(nvrtc.nvrtcVersion())
    # Only `fma` may round a product and a sum once, as on the other back ends.
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false"]
    options.append("-default-device")  # without it, NVRTC 13.0 takes a generic lambda for host code
    options += [] if exact else ["--prec-div=false", "--prec-sqrt=false"]
    if version >= [12, 4]:
        options.append("-minimal")  # it parses no declarations of textures or of the CUDA runtime
    if version >= [12, 9]:
        options.append("--no-cache")  # it would keep a second copy of everything
    description = f"nvrtc {version} {options}\n{source}"
    return code_cache.cached(description, lambda: _compile(source, options))


def _compile(source: str, options: list[str]) -> bytes:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"plan.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if failed:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise DeviceError(
                f"NVRTC cannot compile this step with {' '.join(options)}:\n"
                f"{log.decode(errors='replace').rstrip(chr(0))}\n"
                "If it does not know this card, install nbflow's extra for another CUDA version."
            )
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, size: Any, contents: Any) -> bytes:
    data = bytes(*_checked(size(program)))
    _checked(contents(program, data))
    return data


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    error, *results = returned
    if error:
        raise DeviceError(f"NVRTC failed with {error.name}.")
    return results
