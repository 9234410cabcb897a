"""Finding where the NaN of an aborted step came from, by running it again node by node in NumPy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbflow.compiler.passes import rewrite_everywhere, specialise
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.ir import dims
from nbflow.ir.errors import FeedError, NonFiniteError
from nbflow.ir.graph import Kind, Node, Op, Value
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.traversal import evaluate, functions, ordered, rebuild
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.feeds.conversion import bind_sizes
from nbflow.runtime.feeds.foreign import FILL_OR_DROP
from nbflow.runtime.session import Session
from nbflow.train.data.forms import place_in_rows
from nbflow.train.monitoring.watching import is_watch
from nbflow.train.objective import Objective, Phase


class MissingValueError(NonFiniteError, FeedError):
    """The NaN of a step was in its data."""


class Suspect(NamedTuple):
    """The values of one run of a phase that can abort a step."""

    phase: Phase
    loss: Tensor | None
    updates: dict[Variable, Tensor]


class _Blame(NamedTuple):
    """Where the non-finite elements of a value began."""

    value: Value
    array: Array
    inputs: list[Array]
    deliberate: bool
    """An infinity that was written down, as in a mask. It is to blame only if nothing else is."""
    source: _Blame | None = None
    """The deliberate infinity that this has turned into NaN."""


class _FoundError(Exception):
    """Carries a `_Blame` out of the body of a loop."""


class Postmortem:
    """A replay of the step that was aborted, on the feeds that it had."""

    def __init__(
        self,
        objective: Objective,
        suspects: Sequence[Suspect],
        session: Session,
        clock: Variable,
        feeds: Mapping[Tensor, Array],
    ) -> None:
        self._objective, self._session, self._feeds = objective, session, feeds
        results: dict[tuple[int, Variable | None], Tensor] = {}
        for number, (_, loss, updates) in enumerate(suspects):
            results |= {} if loss is None else {(number, None): loss}
            results |= {(number, variable): new for variable, new in updates.items()}
        self._phases = [suspect.phase for suspect in suspects]
        nodes = ordered(results.values(), feeds)
        written = [*feeds, *(value for node in nodes for value in node.outputs)]
        whole = StepGraph(tuple(feeds), tuple(written), {})
        step = cut_out(whole, training=True, clock=clock, stand_ins={})
        sizes = bind_sizes(list(feeds), [array.shape for array in feeds.values()])
        values = specialise(step.results, sizes)
        sized = dict(zip(written, values, strict=False))
        self._written = {new: old for old, new in reversed(sized.items())}
        self._known = {sized[x]: array for x, array in feeds.items()}
        self._results = {key: sized[value] for key, value in results.items()}

    def error(self, step: int, rows: Array | slice, abort: NonFiniteError) -> NonFiniteError:
        """The report. `rows` are the batch's rows in the data; `abort` is what the device saw."""
        blames = self._replay()
        bad = [(*key, blames[value]) for key, value in self._results.items() if value in blames]
        # The loss if it is bad; otherwise a weight, which says more than the optimiser's state.
        bad.sort(key=lambda each: (each[0], each[1] is not None and not each[1].trainable))
        self._phase = phase = self._phases[bad[0][0] if bad else 0]
        place = f"step {step}" + ("" if phase.name == "loss" else f", phase {phase.name!r}")
        kept = "Nothing of it was committed: the weights are the last good ones."
        if not bad:  # the device rounds differently from NumPy, and overflowed where NumPy did not
            error = NonFiniteError(f"Step {step} overflowed. {kept}\n{abort}")
            target = tensor = None
        else:
            _, target, blame = bad[0]
            blame = _inside(blame)
            tensor = _as_built(self._written.get(blame.value, blame.value), phase.loss)
            missing = tensor in self._feeds and not blame.deliberate
            given = self._in_data(blame.source or blame, rows)
            body = f"{given}\n{FILL_OR_DROP}" if missing else self._computed(tensor, blame, given)
            name = target is not None and self._objective.owners.get(target, name_of(target))
            what = f"the update of {name}" if name else "the loss"
            error = (MissingValueError if missing else NonFiniteError)(
                f"In {place}, {what} is not finite. {kept}\n{body}"
            )
        loss, node = phase.loss, None if tensor is None else tensor.node
        vars(error).update(
            step=step, node=node, tensor=tensor, variable=target, loss=loss, feeds=self._feeds
        )
        vars(error).update(phase=phase.name)
        return error

    def _replay(self) -> dict[Value, _Blame]:
        nodes = ordered(self._results.values())
        variables = [x for node in nodes if isinstance(x := node.outputs[0], Variable)]
        known = self._known | dict(zip(variables, self._session.read(variables), strict=True))
        readers = Counter(x for node in nodes for x in node.inputs)
        blames: dict[Value, _Blame] = {}
        for node in nodes:
            inputs = [known[x] for x in node.inputs]
            if node.outputs[0] in known:
                arrays = [known[node.outputs[0]]]
            else:
                passes = node.op.kind is Kind.CHECK or is_watch(node)
                arrays = inputs[:1] if passes else evaluate(node, inputs)
            for value, array in zip(node.outputs, arrays, strict=True):
                known[value] = array
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    blames[value] = _blame(value, array, inputs, blames)
            readers.subtract(node.inputs)
            for x in node.inputs:
                if not readers[x]:
                    known.pop(x, None)
        return blames

    def _in_data(self, blame: _Blame, rows: Array | slice) -> str:
        """Where in the user's data a blame lies, if it does."""
        tensor = self._written.get(blame.value, blame.value)
        if tensor not in self._feeds:
            return ""
        array = np.atleast_1d(blame.array)
        at = np.argwhere(np.isinf(array) if blame.deliberate else np.isnan(array))[0]
        batched = not isinstance(rows, slice) and len(rows) == len(array)
        where = place_in_rows(np.asarray(rows)[at[0]] if batched else at[0], at[1:])
        what = "an infinity" if blame.deliberate else "a missing value (NaN)"
        return f"The data for {name_of(tensor)} has {what} in {where}.\n{lines_of([tensor])}"

    def _computed(self, tensor: Value, blame: _Blame, given: str) -> str:
        node, array = tensor.node, blame.array
        at = np.unravel_index(np.argmax(np.isnan(array) * 2 + np.isinf(array)), array.shape)
        optimizer = type(self._phase.optimizer).__name__
        within = {
            "gradient": " in the gradient of this line",
            "update": f" in the {optimizer} update",
        }
        named = f" ({tensor.label})" if tensor.label else ""
        named += f" of {'/'.join(node.origin.scope)}" if node.origin.scope else ""
        lines = [
            f"The first bad node is {node.op.name}{named}{within.get(node.origin.role, '')}:",
            f"  {node.origin}",
            f"  result: {_described(array)}",
        ]
        elementwise = node.op.kind is Kind.ELEMENTWISE
        for x, operand in zip(node.inputs, blame.inputs, strict=True):
            there = f"; {operand[at]:.4g} at the bad element" if elementwise and array.ndim else ""
            name = name_of(_unbroadcast(x)).removeprefix("the ")
            lines.append(f"  input {name}: {_described(operand)}{there}")
        return "\n".join(filter(None, [*lines, given, _remedy(node, blame.inputs)]))


def _blame(
    value: Value, array: Array, inputs: list[Array], blames: Mapping[Value, _Blame]
) -> _Blame:
    """A value that is finite has no blame, so an infinity that a softmax absorbs is forgotten."""
    has_nan = bool(np.isnan(array).any())
    causes = [
        (not np.isnan(operand).any(), blames[x].deliberate, number)
        for number, (x, operand) in enumerate(zip(value.node.inputs, inputs, strict=True))
        if x in blames
    ]
    if causes:
        inherited = blames[value.node.inputs[min(causes)[-1]]]
        if not (inherited.deliberate and has_nan):
            return inherited
        return _Blame(value, array, inputs, deliberate=False, source=inherited)
    return _Blame(value, array, inputs, deliberate=not inputs and not has_nan)


def _inside(blame: _Blame) -> _Blame:
    """For a loop or a branch, the first node of its body that goes bad in the same way."""
    outer = blame.value.node
    is_bad = np.isnan if np.isnan(blame.array).any() else np.isinf

    def look(result: Array, *inputs: Array, watched: Value) -> Array:
        if is_bad(result).any() and not any(is_bad(operand).any() for operand in inputs):
            raise _FoundError(blame._replace(value=watched, array=result, inputs=list(inputs)))
        return result

    watch_op = Op("watch", Kind.HOST, infer=lambda y, *xs, watched: y.type, reference=look)

    def watch(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        outputs = rebuild(node, inputs)
        if not inputs or node.op.many or outputs[0].dtype.kind != "f":
            return outputs
        return Node(watch_op, (*outputs, *inputs), {"watched": node.outputs[0]}).outputs

    bodies = {
        name: body._replace(results=tuple(rewrite_everywhere(body.results, lambda: watch)))
        for name, body in functions(outer).items()
    }
    try:
        if bodies:
            evaluate(Node(outer.op, outer.inputs, {**outer.attrs, **bodies}), blame.inputs)
    except _FoundError as found:
        return found.args[0]
    return blame


def _as_built(value: Value, loss: Tensor) -> Value:
    """The user's own tensor for one in a later phase's copy of their graph."""
    node, nodes = value.node, ordered([loss])
    if node in nodes:
        return value
    twins = (n for n in nodes if n.origin is node.origin and n.op is node.op)
    return next(twins, node).outputs[value.position]


def _unbroadcast(value: Value) -> Value:
    while value.node.op.kind is Kind.VIEW and not value.label:
        value = value.node.inputs[0]
    return value


def _described(array: Array) -> str:
    if not array.ndim:
        return f"{array:.4g}"
    finite = array[np.isfinite(array)]
    counts = {"NaN": np.isnan(array), "inf": array == np.inf, "-inf": array == -np.inf}
    facts = [f"{mask.sum()} {name}" for name, mask in counts.items() if mask.any()]
    if finite.size:
        low, high = finite.min(), finite.max()
        span = f"all {low:.4g}" if low == high else f"from {low:.4g} to {high:.4g}"
        facts.append(f"the rest {span}" if facts else span)
    return ", ".join([dims.show(array.shape), *facts])


def _remedy(node: Node, inputs: Sequence[Array]) -> str:
    if not inputs:
        return "Remove the NaN or infinity from it, or keep it out of the loss with nf.where."
    if not all(np.isfinite(operand).all() for operand in inputs):
        return "Keep the infinite input out of it. A mask has to leave something in every row."
    source = node.inputs[0].node.op.name
    if node.op.name == "log" and source in ("softmax", "sigmoid"):
        return f"A probability has rounded to 0. Give the logits to nf.{source}_cross_entropy."
    largest = max(np.abs(operand, dtype=float).max(initial=0) for operand in inputs)
    if largest > 1e12 or node.op.name in ("exp", "expm1"):
        return "The numbers overflowed. Lower the learning rate, scale the data, or clip gradients."
    if node.origin.role == "update":
        return "Give the optimiser an eps above 0: with a zero gradient, it divides 0 by 0."
    return "Keep its input where it is finite, for example with nf.clip or by adding a small eps."
