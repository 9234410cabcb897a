"""Machines that exist on paper, and sessions with several CPU devices."""

import contextlib
import threading

import numpy as np

import nbflow as nf
from nbflow.backends.cuda.cards import Card
from nbflow.runtime.config.host import Host
from nbflow.runtime.config.resolution import resolve
from nbflow.runtime.config.site import Site
from tests.interrupting import press_ctrl_c

MIB = 1 << 20


def cards(count):
    return [Card(number, "Card", 8192 * MIB, -1, 16) for number in range(count)]


def resolved(config, present=(), site=None):
    return resolve(config, present, Host(8, 16384 * MIB), site or Site())


def cpus(*limits, priority=(), **options):
    """A configuration with these limits, and by default a thread for each device."""
    options.setdefault("threads", len(limits))
    return nf.DeviceConfig(cpu=nf.VirtualDevices(limits, priority), **options)


def split(backend, *limits, priority=(), **options):
    """A configuration that splits what `backend` runs on: the first card, or else the CPU."""
    if backend != "gpu":
        return cpus(*limits, priority=priority, **options)
    entry = nf.VirtualDevices(limits, priority)
    return nf.DeviceConfig(gpus=[entry], visible_gpus=[0], **options)


def name(backend, number):
    return f"{'gpu' if backend == 'gpu' else 'cpu'}:{number}"


def calling(action, x):
    """`x`, passed through a NumPy op that calls `action`."""

    def forward(array):
        action()
        return array

    return nf.numpy_op("calling", forward, infer=lambda shape: shape)(x)


def interrupt():
    press_ctrl_c()


def repeat_until_interrupted(seconds, *calls):
    """Python drops an interrupt that lands in a finaliser, so the loop also ends without one."""
    sent = []
    with contextlib.suppress(KeyboardInterrupt):
        threading.Timer(seconds, lambda: sent.append(interrupt())).start()
        last = False
        while not last:
            last = bool(sent)
            for call in calls:
                call()


class Model:
    """A small regression with Adam, whose hidden layer is `width` wide."""

    def __init__(self, width=32, devices=(None, None)):
        nf.seed(0)
        self.x, self.y = nf.placeholder(("batch", 8)), nf.placeholder(("batch", 1))
        with nf.device(devices[0]):
            self.first = nf.nn.Dense(8, width)
            hidden = nf.tanh(self.first(self.x))
        with nf.device(devices[1]):
            self.second = nf.nn.Dense(width, 1)
            self.loss = nf.mean_squared_error(self.second(hidden), self.y)
        self.updates = nf.optim.Adam(0.01).updates(self.loss)
        self.weights = [self.first.weight, self.second.weight]

    def feeds(self, batch=16):
        x = np.random.default_rng(0).normal(size=(batch, 8)).astype("float32")
        return {self.x: x, self.y: x[:, :1] * x[:, 1:2]}

    def train(self, session, steps, batch=16):
        feeds = self.feeds(batch)
        return [float(session.run(self.loss, feeds, updates=self.updates)) for _ in range(steps)]
