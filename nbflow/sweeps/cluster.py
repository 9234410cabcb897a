"""The local cluster, and how much of its machine a worker may use."""

from __future__ import annotations

import logging
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import NamedTuple

import dask
import distributed

from nbflow.backends.cuda.cards import find_cards
from nbflow.ir.errors import DeviceError
from nbflow.runtime.config.device_config import DeviceConfig, whole_number
from nbflow.runtime.config.host import this_host
from nbflow.runtime.config.resolution import thread_budget
from nbflow.runtime.config.site import read_site, site_files
from nbflow.runtime.config.virtual_devices import VirtualDevices
from nbflow.support.interrupts import uninterrupted
from nbflow.support.units import MIB

_MOST_WORKERS = 256
_DEVICE_MEMORY = 0.8
"""Of a worker's memory. A trial that needs more gets an error, before Dask kills the worker."""

_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
"""Jupyter and terminals interrupt the whole process group. The sweep stops its workers itself."""


class Share(NamedTuple):
    """How a local cluster divides the machine."""

    workers: int
    threads: int
    cards: int


def local_share(trials: int, workers: int | None) -> Share:
    """The size of a local cluster: by default a worker for each GPU, or else for each core."""
    site = read_site(site_files())
    cores = thread_budget(DeviceConfig(), this_host(), site)
    try:
        cards = len(find_cards()) if site.backend in ("auto", "gpu") else 0
    except DeviceError:
        cards = 0
    most = int(site.threads.value) if site.threads else _MOST_WORKERS
    count = min(cards or cores, most) if workers is None else workers
    count = min(whole_number("workers", count, 1, most), trials)
    return Share(count, max(1, cores // count), cards)


@contextmanager
def local_client(share: Share) -> Iterator[distributed.Client]:
    """A client of new worker processes, which listen only on loopback and end with the block."""
    stack = ExitStack()
    try:
        # Only a process that is not a daemon may start others, as a trial's DataLoader does.
        stack.enter_context(dask.config.set({"distributed.worker.daemon": False}))
        stack.enter_context(_script_hidden())
        with uninterrupted(), _children_deaf():  # a cluster that is half started cannot be closed
            cluster = distributed.LocalCluster(
                n_workers=share.workers,
                threads_per_worker=1,
                memory_limit=this_host().memory_bytes // share.workers,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                silence_logs=logging.CRITICAL,
                preload=[_IGNORE_INTERRUPTS],
            )
            stack.enter_context(cluster)
            client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        yield client
    finally:
        with uninterrupted():
            stack.close()


@contextmanager
def _children_deaf() -> Iterator[None]:
    """Processes and threads that start in this block inherit a mask that shuts out interrupts."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting it would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Hide the user's script, which each new process would import, running its sweep again."""
    main = vars(sys.modules["__main__"])
    origins = {name: main[name] for name in main.keys() & {"__file__", "__spec__"}}
    main.update(dict.fromkeys(origins))
    try:
        yield
    finally:
        main.update(origins)


def config_for(worker: distributed.Worker, share: Share | None) -> DeviceConfig:
    """The devices of a trial. The workers of a local cluster divide the site's caps."""
    site, host, parts = read_site(site_files()), this_host(), share.workers if share else 1
    threads = share.threads if share else worker.state.nthreads
    threads = min(threads, thread_budget(DeviceConfig(), host, site))
    memory = min(worker.memory_manager.memory_limit or math.inf, host.memory_bytes)
    cap = site.cpu_memory_mb.value / parts if site.cpu_memory_mb else math.inf
    cpu = VirtualDevices([min(_DEVICE_MEMORY * memory / MIB, cap)])
    if not (share and share.cards):
        return DeviceConfig(cpu, threads=threads)
    gpus = [VirtualDevices([site.gpu_memory_mb.value / parts])] if site.gpu_memory_mb else []
    return DeviceConfig(cpu, gpus, [int(str(worker.name)) % share.cards], threads)
