"""Printing a measured figure beside its target."""

import platform
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

from benchmarks.avx2 import follow_the_libraries

missed = []
"""The names of the targets that did not hold."""


def check(name, figure, most, detail=""):
    """Print `figure`, which should be `most` or less."""
    holds = figure <= most
    print(f"{'ok    ' if holds else 'MISSED'} {name}: {figure:.3g} (at most {most:g}) {detail}")
    if not holds:
        missed.append(name)


def describe_machine():
    from nbflow.runtime.config.host import usable_cores

    cores, load = usable_cores(), psutil.getloadavg()[0]
    print(f"{platform.platform()}, {cores} cores, load average {load:.2f}")


def fresh_process():
    """An executor with one new interpreter, which shares no threads, caches or memory."""
    return ProcessPoolExecutor(1, get_context("spawn"), follow_the_libraries)


def apart(function, *args):
    """What `function` returns in a new interpreter."""
    with fresh_process() as process:
        return process.submit(function, *args).result()
