"""`Session`: the values of variables, the devices they live on, and the steps that change them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

from nbflow.ir import origin
from nbflow.ir.errors import DeviceError, FeedError, GraphError
from nbflow.ir.graph import Value
from nbflow.ir.messages import warn
from nbflow.ir.types import DTYPES, INT64, Array, nearest_dtype
from nbflow.ops.core.scopes import device_name
from nbflow.ops.core.sources import variable as new_variable
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.context import Context
from nbflow.runtime.feeds.conversion import adopt, as_array, bind_sizes
from nbflow.runtime.feeds.resident import Resident
from nbflow.runtime.memory import migration
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.idle import release_when_idle
from nbflow.runtime.memory.variables import VariableBuffer
from nbflow.runtime.profile import Profile, trace
from nbflow.runtime.run_cache import RunCache
from nbflow.runtime.setup import Setup
from nbflow.runtime.step import Feeds, Step
from nbflow.support import trees
from nbflow.support.interrupts import uninterrupted


class Session:
    """Runs graphs on a back end: "reference", "cpu", "gpu", or "auto" for a GPU if there is one.

    With `precision="tf32"`, a GPU may round the factors of float32 products to 10 bits. With
    "bfloat16" it also stores large activations in 16 bits. Variables and results stay float32.

    >>> x = nf.placeholder(("batch",))
    >>> with nf.Session("cpu") as session:
    ...     session.run(2 * x, {x: [1, 2]}).tolist()
    [2.0, 4.0]
    """

    def __init__(
        self,
        backend: str = "auto",
        config: DeviceConfig | None = None,
        *,
        precision: str = "float32",
    ) -> None:
        config = DeviceConfig() if config is None else config
        self._context = context = Context(Setup(backend, config, precision))
        self._told_of_precision = False
        self._tell_of_precision()
        self.state, self.faults, self._programs = context.state, context.faults, context.programs
        self._steps = RunCache[Step]()
        with origin.inheriting(origin.Origin()):
            self._clock = new_variable(0, INT64, "tick", trainable=False)
        release_when_idle(context)

    @property
    def lock(self) -> threading.RLock:
        """While it is held no step starts, so after `synchronize` its holder is between steps."""
        return self._context.lock.in_turn()

    @property
    def setup(self) -> Setup:
        return self._context.setup

    @property
    def backend(self) -> str:
        """The back end in use: "reference", "cpu" or "gpu"."""
        return self.setup.backend

    @property
    def precision(self) -> str:
        """The precision that was asked for: "float32", "tf32" or "bfloat16"."""
        return self.setup.precision

    @property
    def config(self) -> DeviceConfig:
        """The configuration in force."""
        return self.setup.config

    @property
    def devices(self) -> list[Device]:
        """The virtual devices. Unplaced nodes go to the first."""
        self._programs.free_dropped()
        return list(self.setup.devices.values())

    def run(
        self,
        fetches: Any,
        feeds: Feeds | None = None,
        *,
        updates: Mapping[Variable, Any] | None = None,
        training: bool = False,
        feed_dict: Feeds | None = None,
    ) -> Any:
        """The values of `fetches`. All `updates` then take effect together, or none does.

        `feed_dict` is TensorFlow's name for `feeds`.
        """
        if feed_dict is not None:
            if feeds is not None:
                raise FeedError("feed_dict is another name for feeds. Give only one of them.")
            feeds = feed_dict

        def compiled() -> Step:
            return self.compile(fetches, updates=updates, training=training)

        alone = isinstance(fetches, Value)  # the usual case, and a quicker one
        leaves, structure = ([fetches], ...) if alone else trees.flatten(fetches)
        if updates is not None:
            is_mapping = isinstance(updates, (dict, Mapping))  # the first test is quicker
            leaves += [*updates, *updates.values()] if is_mapping else [updates]
        for leaf in leaves:
            if not isinstance(leaf, Value):  # an array may have changed by the next call
                return compiled()(feeds)
        with self.lock:
            step = self._steps.find((structure, training), leaves, feeds, compiled)
        return step(feeds)

    def compile(
        self,
        fetches: Any,
        *,
        updates: Mapping[Variable, Any] | None = None,
        training: bool = False,
        clock: Variable | None = None,
    ) -> Step:
        """`run` as a function of the feeds.

        Random draws depend on `clock`, an int64 scalar variable that a step with draws advances
        unless `updates` does. By default it is the session's own.
        """
        self._programs.free_dropped()
        clock = self._clock if clock is None else clock
        return Step(self._context, fetches, updates, training, clock)

    def profile(
        self,
        fetches: Any,
        feeds: Feeds | None = None,
        *,
        updates: Mapping[Variable, Any] | None = None,
        training: bool = False,
    ) -> Profile:
        """`run`, with the time and memory of each kernel on each device. Updates take effect."""
        with self.lock:
            self.synchronize()
            return trace(self.compile(fetches, updates=updates, training=training), feeds)

    def put(self, array: Any, device: str | None = None) -> Resident:
        """A copy of `array` on a device, which can be fed without being sent again."""
        data = adopt(array)
        if data.dtype not in DTYPES:
            native = data.dtype.newbyteorder("=")
            data = data.astype(native if native in DTYPES else nearest_dtype(native))
        with self.lock:
            name, setup = None if device is None else device_name(device), self.setup
            if name and name not in setup.devices and not setup.config.soft_placement:
                raise DeviceError(f"There is no {name}, only {', '.join(setup.devices)}.")
            return migration.put(self._context, data, name)

    def buffer_of(self, resident: Resident) -> VariableBuffer:
        """Where resident data is now. The caller holds the lock."""
        return migration.buffer_of(self._context, resident)

    def converted(self, resident: Resident, tensor: Value) -> Resident:
        """Resident data in the type of the tensor that it is fed to."""
        with self.lock:
            return migration.converted(self._context, resident, tensor)

    def assign(self, variable: Variable, value: Any) -> None:
        """Set a variable, from the next step on."""
        self.write({variable: value})

    def write(self, values: Mapping[Variable, Any]) -> None:
        """Set several variables: all of them, or none."""
        arrays = {}
        for variable, value in values.items():
            if not isinstance(variable, Variable):
                raise GraphError(f"Only a variable can be assigned, but this is {variable!r}.")
            arrays[variable] = as_array(variable, value)
            bind_sizes([variable], [arrays[variable].shape])
        with self.lock:
            self.setup.executor.wait()
            with uninterrupted():
                for variable, array in arrays.items():
                    self.state.write(variable, array)

    def read(self, variables: Iterable[Variable]) -> list[Array]:
        """The values of variables between two steps, for saving or showing. It compiles nothing."""
        with self.lock:
            self.synchronize()
            return [self.state.read(variable) for variable in variables]

    def synchronize(self) -> None:
        """Wait for every step, and raise the error of one that failed."""
        with self.lock:
            self._context.synchronize()

    def configure(
        self,
        backend: str | None = None,
        config: DeviceConfig | None = None,
        *,
        precision: str | None = None,
    ) -> None:
        """Change the back end, devices or precision, between two steps. What is not given stays.

        Variables keep their values. If the change is refused, so does the whole old set-up.
        """
        with self.lock:
            old = self.setup
            config = old.config if config is None else config
            new = Setup(backend or old.requested, config, precision or old.precision)
            migration.change_setup(self._context, new)
            release_when_idle(self._context)
            self._tell_of_precision()

    def release(self) -> None:
        """Move the variables to the host and give all device memory back, until the next step."""
        with self.lock:
            migration.offload_all(self._context)

    def retire(self, cell: origin.CellRun) -> None:
        """Take what an earlier run of a cell built off the devices. Its values are kept."""
        with self.lock:
            self.setup.executor.wait()
            stale = [v for v in self.state.loaded() if v.node.origin.cell is cell]
            self._programs.evict(
                lambda subgraph, program: (
                    cell in subgraph.cells or not program.plan.variables.keys().isdisjoint(stale)
                )
            )
            self._steps.forget(lambda step: step.uses(cell))
            for variable in stale:
                self.state.offload(variable)

    def close(self) -> None:
        """Free everything, once submitted steps have ended. The variables lose their values."""
        with self.lock:
            if not self.closed:
                self.setup.executor.close()
            self._programs.evict()
            for variable in self.state.variables():
                self.state.discard(variable)
            self._steps.forget()
            self._context.current = None

    @property
    def closed(self) -> bool:
        return self._context.current is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.closed:
            return "<Session, closed>"
        return f"<Session {self.backend}: {', '.join(self.setup.devices)}>"

    def _tell_of_precision(self) -> None:
        if self.setup.lacks and not self._told_of_precision:
            self._told_of_precision = True
            warn(
                f"{self.setup.lacks} has no bfloat16, so this session runs in float32. bfloat16 "
                "needs the gpu back end on a card of compute capability 8.0 or more."
            )


_default: Session | None = None


def default_session() -> Session:
    """The session that the magics, the panel and `Trainer` use unless they are given one.

    >>> nf.default_session() is nf.default_session()
    True
    """
    global _default
    if _default is None or _default.closed:
        _default = Session()
    return _default


def set_default_session(session: Session | None) -> Session | None:
    """Replace the default session, and return the one before. `None` means a fresh one."""
    global _default
    before, _default = _default, session
    return before


def run(
    fetches: Any,
    feeds: Feeds | None = None,
    *,
    updates: Mapping[Variable, Any] | None = None,
    training: bool = False,
    feed_dict: Feeds | None = None,
) -> Any:
    """`Session.run` in the default session.

    >>> x = nf.placeholder(("batch",))
    >>> float(nf.run(nf.sum(x), {x: [1, 2, 3]}))
    6.0
    """
    session = default_session()
    return session.run(fetches, feeds, updates=updates, training=training, feed_dict=feed_dict)
