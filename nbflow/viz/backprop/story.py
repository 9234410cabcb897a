"""The steps of a forward and a backward pass over the boxes of a diagram, in words and numbers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nbflow.ir import dims, origin
from nbflow.ir.graph import Value
from nbflow.ir.types import Array
from nbflow.ops.core.sources import uniform_value
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms.gradients import backpropagate
from nbflow.viz.backprop.rules import filled, rules_of
from nbflow.viz.graph.diagram import Box, Diagram
from nbflow.viz.graph.outline.outline import Item
from nbflow.viz.graph.overlays.probing import Probe, gradients
from nbflow.viz.graph.wording import MOST_LISTED, number, summary


@dataclass(frozen=True, eq=False)
class Step:
    """One position of the slider."""

    phase: Literal["forward", "backward"]
    title: str
    lines: list[str]
    lit: Box | None
    valued: frozenset[Box]
    """The boxes whose values are known by now."""
    slopes: dict[Box, str]
    """The gradients so far, as text."""


class _Share(NamedTuple):
    """What one use of a value adds to its gradient."""

    position: int
    receiver: Value
    amount: Value


class Story:
    """All the steps of a forward and a backward pass, from one run of the graph."""

    def __init__(self, diagram: Diagram, loss: Value, probe: Probe) -> None:
        self._diagram = diagram
        firsts = {box: item.order for item, box in reversed(diagram.box_of.items())}
        self._boxes = _after_their_inputs(sorted(firsts, key=firsts.__getitem__), diagram)
        self._box_of = {box.values[0]: box for box in diagram.boxes if len(box.values) == 1}
        self.values = list(self._box_of)
        own = diagram.own.items()
        self._ops = {box: item for item, box in own if _is_one_op(box)}
        self._uses = Counter(link.value for item in diagram.box_of for link in item.links)
        unseen = (item for item in diagram.box_of if item not in diagram.own)
        self._used_unseen = {link.value for item in unseen for link in item.links}
        self._names = _names(diagram)
        self.gradients = gradients(loss, self._box_of, probe.feeds)
        self._shares = {box: list(self._shares_of(item)) for box, item in self._ops.items()}
        amounts = [share.amount for shares in self._shares.values() for share in shares]
        self.arrays = probe.arrays([loss, *self._box_of, *self.gradients.values(), *amounts])
        self.steps = [*self._forward(), *self._backward(loss)]

    def _operands(self, item: Item) -> list[Value]:
        """What the user gave to the op: its inputs, before they were broadcast or checked."""
        if item.whole_call:
            return [link.value for link in item.links if link.value is not None]
        linked = {link.value for link in item.links}
        found = []
        for x in item.values[0].node.inputs:
            while x not in linked and x.node.inputs:
                x = x.node.inputs[0]
            found.append(x)
        return found

    def _called(self, x: Value) -> str:
        filling = uniform_value(x)
        return self._names.get(x) or (x.node.op.name if filling is None else number(filling))

    def _number(self, x: Value) -> str | None:
        """`x` as it is put into a formula. Arrays are not."""
        if x in self.arrays:
            return summary(self.arrays[x]) if self.arrays[x].ndim == 0 else None
        return None if (filling := uniform_value(x)) is None else number(filling)

    def _formula(self, item: Item) -> str:
        names = [self._called(x) for x in self._operands(item)]
        if rules := rules_of(item):
            return filled(rules[0], dict(zip("ab", names, strict=False)))
        return f"{item.what.partition('(')[0]}({', '.join(names)})"

    def _shares_of(self, item: Item) -> Iterator[_Share]:
        y = item.values[0]
        node, operands = y.node, self._operands(item)
        if y not in self.gradients:
            return
        if item.whole_call:
            found = gradients(y, operands, operands, self.gradients[y])
            yield from (
                _Share(operands.index(x), x, g) for x, g in found.items() if x in self.gradients
            )
            return
        if not node.op.vjp:
            return
        with origin.within(role="gradient"):
            shares = node.op.vjp(self.gradients[y], y, *node.inputs, **node.attrs)
            shares = [shares] if isinstance(shares, Tensor) else shares
            for at, x in enumerate(operands):
                if x in self.gradients and shares[at] is not None:
                    (amount,) = backpropagate([node.inputs[at]], [shares[at]], [x])
                    if amount is not None:
                        yield _Share(at, x, amount)

    def _forward(self) -> Iterator[Step]:
        sources = [box for box in self._boxes if box.role in ("feed", "variable", "constant")]
        valued = set(sources)
        given = [self._equation(box) for box in sources if box.values][:6]
        yield Step("forward", "The inputs", given, None, frozenset(valued), {})
        for box in self._boxes:
            if box not in valued:
                valued |= {box, *self._results_of(box)}
                lines = [self._equation(box)] if len(box.values) == 1 else []
                yield Step("forward", box.title, lines, box, frozenset(valued), {})

    def _results_of(self, box: Box) -> list[Box]:
        return [a.head for a in self._diagram.arrows if a.tail is box and a.head.role == "fetch"]

    def _equation(self, box: Box) -> str:
        y = box.values[0]
        sides = [self._names[y]]
        if item := self._ops.get(box):
            rules = rules_of(item)
            sides += [self._formula(item), self._with_numbers(rules[0], item) if rules else ""]
        return _chain(sides, self.arrays[y])

    def _with_numbers(self, rule: str, item: Item) -> str:
        y = item.values[0]
        letters = dict(zip("ab", self._operands(item), strict=False)) | {"y": y}
        letters |= {"g": self.gradients[y]} if y in self.gradients else {}
        texts = {letter: self._number(x) or "" for letter, x in letters.items()}
        return filled(rule, texts) if all(texts.values()) else ""

    def _backward(self, loss: Value) -> Iterator[Step]:
        everything = frozenset(self._diagram.boxes)
        arrows = [a for a in self._diagram.arrows if a.flow in ("data", "transfer")]
        waiting = Counter(tail for tail, _ in {(a.tail, a.head) for a in arrows})
        last = self._box_of.get(loss)
        slopes = {last: self._slope(loss)} if last and loss in self.gradients else {}
        start = [f"grad({self._called(loss)}) = 1"]
        yield Step("backward", "The start", start, last, everything, dict(slopes))
        sums: dict[Value, Array] = {}
        for box in reversed(self._boxes):
            inputs = list(dict.fromkeys(a.tail for a in arrows if a.head is box))
            waiting.subtract(inputs)
            lines = [self._pass_back(box, share, sums) for share in self._shares.get(box, ())]
            for x, total in sums.items():
                if self._box_of[x] in inputs:
                    slopes[self._box_of[x]] = f"grad {summary(total, as_norm=True)} …"
            for x in self.gradients:
                if (source := self._box_of[x]) in inputs and not waiting[source]:
                    slopes[source] = self._slope(x)
                    if box not in self._ops or x in self._used_unseen:
                        total = self.arrays[self.gradients[x]]
                        line = _chain([f"grad({self._names[x]})"], total, as_norm=True)
                        lines.append(line + ", with what is folded away" * (box in self._ops))
            if lines or (box.role == "block" and box in slopes):
                yield Step("backward", box.title, lines, box, everything, dict(slopes))

    def _slope(self, x: Value) -> str:
        return f"grad {summary(self.arrays[self.gradients[x]], as_norm=True)}"

    def _pass_back(self, box: Box, share: _Share, sums: dict[Value, Array]) -> str:
        """The line for one share, which is also added to `sums`."""
        item, x, amount = self._ops[box], share.receiver, self.arrays[share.amount]
        y = item.values[0]
        rule = _share_rule(item, share.position)
        names = dict(zip("ab", map(self._called, self._operands(item)), strict=False))
        names |= {"y": self._names[y], "g": f"grad({self._names[y]})"}
        formula = filled(rule, names) if rule else f"{names['g']} through {item.what}"
        if rule and y.node.inputs[share.position].shape != x.shape:
            formula += ", summed over the axes that were broadcast"
        numbers = self._with_numbers(rule, item) if rule else ""
        line = _chain([formula, numbers], amount, as_norm=True)
        again = x in sums
        sums[x] = sums[x] + amount if again else amount
        total = f", which makes {summary(sums[x], as_norm=True)}" if again else ""
        sign = "+=" if self._uses[x] > 1 else "="
        return f"grad({self._names[x]}) {sign} {line}{total}"


def _is_one_op(box: Box) -> bool:
    return box.role == "op" and len(box.values) == 1 and not box.values[0].node.op.many


def _share_rule(item: Item, position: int) -> str:
    rules = rules_of(item)[1:]
    return rules[position] if position < len(rules) else ""


def _chain(sides: list[str], array: Array, *, as_norm: bool = False) -> str:
    """`a = b = 4`, without the sides that say nothing new. A big array is only described."""
    if array.size > MOST_LISTED:
        described = f"shape {dims.show(array.shape)}, {summary(array, as_norm=as_norm)}"
        return f"{' = '.join(filter(None, sides))}:  {described}"
    return " = ".join(dict.fromkeys(filter(None, [*sides, summary(array)])))


def _names(diagram: Diagram) -> dict[Value, str]:
    """A name for each value in formulas. What leaves a folded block is called after it."""
    names: dict[Value, str] = {}
    for item, box in diagram.box_of.items():
        earlier = box.role == "op" and item not in diagram.own
        name = f"{box.title}_before" if earlier else item.name or box.title.partition(": ")[0]
        names |= dict.fromkeys(item.values, name)
    variables = [item for item in diagram.own if item.role == "variable"]
    uses = Counter(item.name for item in variables)
    for item in variables:
        if uses[item.name] > 1 and item.parent.name:  # the weights of two layers
            names |= dict.fromkeys(item.values, f"{item.parent.name}.{item.name}")
    return names


def _after_their_inputs(boxes: list[Box], diagram: Diagram) -> list[Box]:
    """The boxes in the given order, except that each comes after all that it takes."""
    needs: dict[Box, set[Box]] = defaultdict(set)
    for arrow in diagram.arrows:
        if arrow.flow in ("data", "transfer"):
            needs[arrow.head].add(arrow.tail)
    done: dict[Box, None] = {}
    while left := [box for box in boxes if box not in done]:
        done[next((box for box in left if needs[box] <= done.keys()), left[0])] = None
    return list(done)
