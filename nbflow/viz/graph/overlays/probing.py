"""Running a graph in order to look at it, without leaving a trace in the session."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from nbflow.compiler.plan import Plan
from nbflow.compiler.tasks import Task
from nbflow.ir import dims, origin
from nbflow.ir.errors import FeedError, GraphError
from nbflow.ir.graph import Value
from nbflow.ir.messages import explain
from nbflow.ir.traversal import ordered, rebuild, rewrite
from nbflow.ir.types import INT64, Array
from nbflow.ops.core.sources import example_of, ones_like, placeholder_op, variable
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.feeds.conversion import bind_sizes, missing_feeds
from nbflow.runtime.profile import trace
from nbflow.runtime.session import Session, default_session
from nbflow.runtime.step import Feeds, Step
from nbflow.transforms.gradients import backpropagate


class Probe:
    """Computes values of one graph for one set of feeds."""

    def __init__(
        self,
        fetches: Sequence[Value],
        feeds: Feeds | None,
        session: Session | None,
        updates: Mapping[Variable, Value] | None = None,
    ) -> None:
        self._fetches, self._updates = list(fetches), dict(updates or {})
        self.feeds = with_examples([*fetches, *self._updates.values()], feeds)
        self._session = session
        self.unfed: list[Value] = []
        self._unknown: set[Value] = set()
        self._variables, sized = [], _symbols(self.feeds)
        for node in ordered([*fetches, *self._updates.values()], self.feeds):
            y = node.outputs[0]
            if isinstance(y, Variable):
                self._variables.append(y)
            elif node.op is placeholder_op:
                self.unfed.append(y)
            unsized = _symbols(node.outputs) - sized
            if node.op is placeholder_op or unsized or not self._unknown.isdisjoint(node.inputs):
                self._unknown.update(y for y in node.outputs if y not in self.feeds)

    @cached_property
    def session(self) -> Session:
        """Where it runs. A graph that lacks feeds opens no session, and loads no weights."""
        session = self._session or default_session()
        # Reading refuses a variable that only another session has trained; running would not.
        session.read(v for v in self._variables if v not in session.state)
        return session

    def knows(self, value: Value) -> bool:
        """Whether the feeds are enough for `value`."""
        return value not in self._unknown

    def timed(self) -> tuple[Plan, dict[Task, float]]:
        """A plan, and the seconds of its tasks. It fetches the updates, and so commits none."""
        step = self._step([*self._fetches, *self._updates.values()])
        with self.session.lock:
            self.session.synchronize()
            profile = trace(step, self.feeds)
        return profile.plan, {event.task: event.end - event.start for event in profile.events}

    def plan(self) -> Plan:
        """What the compiler makes of the step. With updates, it is a training step."""
        return self._step(self._fetches, self._updates).plan(self.feeds)

    @property
    def sizes(self) -> dict[str, int]:
        """The dynamic dims, as the feeds have them."""
        if self.unfed:
            raise missing_feeds(self.unfed)
        return self.fed_sizes()

    def fed_sizes(self) -> dict[str, int]:
        """The dynamic dims that the feeds fix."""
        return bind_sizes(list(self.feeds), [np.shape(data) for data in self.feeds.values()])

    def _step(self, values: list[Value], updates: Mapping[Variable, Value] | None = None) -> Step:
        """A step with a clock of its own, so that looking changes no later random draw."""
        with origin.inheriting(origin.Origin()):
            clock = variable(0, INT64, "tick", trainable=False)
        return self.session.compile(values, updates=updates, training=bool(updates), clock=clock)

    def arrays(self, values: Iterable[Value]) -> dict[Value, Array]:
        wanted = list(dict.fromkeys(values))
        return dict(zip(wanted, self._step(wanted)(self.feeds), strict=True)) if wanted else {}


def checked_feeds(feeds: Any) -> Feeds:
    """`feeds` as a dict whose keys are tensors."""
    if feeds is None:
        return {}
    if not hasattr(feeds, "items") or not all(isinstance(key, Tensor) for key in feeds):
        raise FeedError(
            "Feeds are a dict such as {x: array}, with the tensors themselves as the keys."
        )
    return dict(feeds)


def examples(values: Sequence[Value], fed: Container[Value] = ()) -> dict[Any, Array]:
    """The example of each placeholder that `values` need, if it has one."""
    inputs = (node.outputs[0] for node in ordered(values, fed) if node.op is placeholder_op)
    return {x: data for x in inputs if (data := example_of(x)) is not None}


def with_examples(values: Sequence[Value], feeds: Any) -> Feeds:
    """`feeds`, and the examples of other inputs, except those that share a dim with a feed.

    Example labels would be for other rows than the images that are fed.
    """
    given = checked_feeds(feeds)
    fixed, found = _symbols(given), examples(values, given)
    return {**{x: data for x, data in found.items() if not fixed & _symbols([x])}, **given}


def _symbols(values: Iterable[Value]) -> set[str]:
    return {name for value in values for dim in value.shape for name in dims.symbols(dim)}


def could_be_loss(value: Value) -> bool:
    """Whether it is one float."""
    return value.dtype.kind == "f" and all(dim == 1 for dim in value.shape)


def loss_among(fetches: Sequence[Value]) -> Value:
    """The fetch to differentiate: the float scalar called loss, or else the first with a slope."""
    scalars = list(filter(could_be_loss, fetches))
    if not scalars:
        remedy = "Reduce it with nf.sum or nf.mean, and draw that."
        raise GraphError(explain("Gradients are those of a float scalar", fetches[:3], remedy))

    def flat(y: Value) -> bool:
        sources = [node.outputs[0] for node in ordered([y]) if not node.inputs]
        return not gradients(y, sources, {})

    return min(scalars, key=lambda y: (y.label != "loss", len(scalars) > 1 and flat(y)))


def gradients(
    loss: Value, values: Iterable[Value], fed: Iterable[Value], upstream: Tensor | None = None
) -> dict[Value, Tensor]:
    """The gradient of `loss` at each of `values` that has one. None flows past a fed tensor."""
    xs = [x for x in dict.fromkeys(values) if x.dtype.kind == "f"]
    with origin.within(role="gradient"):
        cuts = {x: placeholder_op(shape=x.shape, dtype=x.dtype) for x in fed if x.node.inputs}
        y, *at = rewrite([loss, *xs], rebuild, cuts)
        found = backpropagate([y], [ones_like(y) if upstream is None else upstream], at)
    having = {x: g for x, g in zip(xs, found, strict=True) if g is not None}
    if not cuts:
        return dict(having)
    uncut = rewrite(list(having.values()), rebuild, {cut: x for x, cut in cuts.items()})
    return dict(zip(having, cast(list[Tensor], uncut), strict=True))
