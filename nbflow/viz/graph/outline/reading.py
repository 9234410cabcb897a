"""From a graph to its outline.

Nodes that the user did not write get no item: implicit broadcasts, casts and checks are passed
through, a plain number is written into the op that takes it, and a call is one item.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import functions, ordered
from nbflow.ops.core.sources import literal_op, placeholder_op, uniform_value
from nbflow.ops.core.tensor import Variable
from nbflow.ops.random import draw_op
from nbflow.ops.shapes.views import broadcast_op
from nbflow.viz.graph.outline.calls import Call, find_calls, has_bodies
from nbflow.viz.graph.outline.names import Names
from nbflow.viz.graph.outline.outline import Block, Item, Link, Role
from nbflow.viz.graph.wording import number

_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_IMPLICIT = {broadcast_op.name: "broadcast_to", "cast": "cast"}
"""Ops that are added unasked, each with the function by which a user asks for it."""


def read_graph(
    fetches: Sequence[Value], updates: Mapping[Variable, Value], fed: Container[Value], names: Names
) -> Block:
    """The outline of what `fetches` and `updates` need. Nothing behind a fed value is read."""
    root = Block()
    reader = _Reader(root, names, set(fetches), fed)
    reader.read([*fetches, *updates, *updates.values()])
    for fetch in fetches:
        item = reader.link(fetch).source
        item.fetched = not item.is_source
    for variable, value in updates.items():
        new, old = reader.link(value), reader.link(variable)
        block = root.enter("update", ()) if value.node.origin.role == "update" else root
        name = f"{old.source.name or 'variable'} ←"
        update = Item("update", "update", value.node.origin, new.source.order + 0.5, block)
        update.name, update.links = name, [new]
        block.children.append(update)
        old.source.links.append(Link(update, variable.shape, flow="write"))
    return root


@dataclass
class _Reader:
    """Reads one graph, or the body of one loop or branch, into `block`."""

    block: Block
    names: Names
    wanted: Container[Value]
    fed: Container[Value]
    owner: Node | None = None
    """The loop or branch whose body this is."""
    links: dict[Value, Link] = field(default_factory=dict)

    def read(self, results: Sequence[Value]) -> None:
        nodes = ordered(results, self.fed)
        calls = find_calls(nodes, results, lambda n: self._is_source(n) or self._is_implicit(n))
        used = {*results, *(x for node in nodes for x in node.inputs)}
        for node in nodes:
            y = node.outputs[0]
            if node in calls:
                self._read_call(node, calls)
            elif y in self.links or self._is_source(node):
                continue  # a source gets its item when something shows a link to it
            elif self._is_implicit(node):
                self.links[y] = self.link(node.inputs[0])
            elif has_bodies(node):
                self._read_control_flow(node, used)
            else:
                self._read_op(node)

    def link(self, value: Value) -> Link:
        """The link by which an item takes `value`."""
        if value not in self.links:
            role: Role = "variable" if isinstance(value, Variable) else "constant"
            if value in self.fed or value.node.op is placeholder_op:
                role = "feed"
            item = self._add(role, value.node, self.block, (value,))
            if role == "constant" and (filling := uniform_value(value)) is not None:
                item.what = number(filling)
        return self.links[value]

    def _is_source(self, node: Node) -> bool:
        """Whether it computes nothing. `zeros` and the like are broadcasts of a plain number."""
        if node.op is broadcast_op:
            return self._plain_number(node.inputs[0]) is not None
        return not node.inputs and not has_bodies(node)

    def _plain_number(self, value: Value) -> str | None:
        """How to write an operand that is one nameless number."""
        if value in self.fed or value in self.wanted or self.names.of(value):
            return None
        if value.node.op is broadcast_op:
            return self._plain_number(value.node.inputs[0])
        return number(value.node.attrs["value"]) if value.node.op is literal_op else None

    def _is_implicit(self, node: Node) -> bool:
        y = node.outputs[0]
        hidden = node.op.name in _IMPLICIT or node.op.kind is Kind.CHECK
        asked = node.origin.call == _IMPLICIT.get(node.op.name)
        return hidden and not asked and y not in self.wanted and not self.names.of(y)

    def _is_internal(self, value: Value, user: Node) -> bool:
        """Whether a call made this operand for itself: a draw's seed, or a rule's number."""
        if user.op is draw_op:
            return not value.node.inputs and not self.owner
        return user.origin.role == "gradient" and self._plain_number(value) is not None

    def _read_call(self, node: Node, calls: Mapping[Node, Call]) -> None:
        call = calls[node]
        outer = [x for x in node.inputs if calls.get(x.node) is not call or x in self.fed]
        links = [self.link(x) for x in outer if not self._is_internal(x, node)]
        if call.item is None:
            call.item = self._add("op", node, self._block_of(node), call.results)
            call.item.what, call.item.whole_call = call.what, True
        else:
            call.item.nodes.append(node)
        for y in node.outputs:
            if y not in self.fed:
                self.links.setdefault(y, Link(call.item, y.shape, y))
        for link in links:
            if link not in call.links:
                call.links.add(link)
                call.item.links.append(link)

    def _read_op(self, node: Node) -> None:
        inline = node.op.kind is Kind.ELEMENTWISE
        numbers = [self._plain_number(x) if inline else None for x in node.inputs]
        links = [self.link(x) for x, n in zip(node.inputs, numbers, strict=True) if n is None]
        item = self._add("op", node, self._block_of(node), node.outputs)
        item.links = links
        if item.what in _MIRRORED and numbers[0]:  # `x > 0` is built as `0 < x`
            item.what, numbers = _MIRRORED[item.what], numbers[::-1]
        if any(numbers):
            item.what += f"({', '.join(n or '·' for n in numbers)})"

    def _read_control_flow(self, node: Node, used: Container[Value]) -> None:
        bodies = functions(node)
        length = node.attrs.get("length")
        counted_as = " x" if isinstance(length, int) else " over "
        times = "" if length is None else f"{counted_as}{length}"
        block = self._block_of(node).add(node.op.name + times)
        taken = max(len(body.parameters) for body in bodies.values())
        links = [self.link(x) for x in node.inputs[: len(node.inputs) - taken]]
        arguments = [self.link(x) for x in node.inputs[len(node.inputs) - taken :]]
        for name, body in bodies.items():
            inside = block.add(name) if len(bodies) > 1 else block
            results = self._read_body(node, body, inside, arguments, name == "body")
            pairs = zip(results, node.outputs, strict=False)
            links += results if name == "test" else [link for link, y in pairs if y in used]
        self._add("op", node, block, node.outputs).links = links

    def _read_body(
        self, node: Node, body: Function, block: Block, arguments: list[Link], loops: bool
    ) -> list[Link]:
        """Read the body of a loop or branch. What changes each iteration comes in by a port."""
        carries = len(node.outputs) if node.op.kind is Kind.WHILE else node.attrs.get("carries", 0)
        kinds = ["carry"] * carries + ["row"] * node.attrs.get("sequences", 0)
        inner = _Reader(block, self.names, (), (), node)
        inner.links = dict(zip(body.parameters, arguments, strict=True))
        ports = []
        for kind, parameter, argument in zip(kinds, body.parameters, arguments, strict=False):
            ports.append(inner._add("port", parameter.node, block, (parameter,)))
            ports[-1].what, ports[-1].links = kind, [argument]
        inner.read(body.results)
        results = [inner.link(result) for result in body.results]
        for port, result in zip(ports[: carries * loops], results, strict=False):
            port.links.append(result._replace(flow="next"))
        return results

    def _block_of(self, node: Node) -> Block:
        scope = node.origin.scope
        if scope and scope[-1] == node.origin.call and not scope[-1].kind:
            scope = scope[:-1]  # the call's own, around what is one box
        if self.owner:
            return self.block.enter("forward", scope[len(self.owner.origin.scope) :])
        return self.block.enter(node.origin.role, scope)

    def _add(self, role: Role, node: Node, block: Block, values: tuple[Value, ...]) -> Item:
        called = role == "op" and node.origin.role != "gradient" and not has_bodies(node)
        what = node.origin.call if called and node.origin.call else node.op.name
        item = Item(role, what, node.origin, node.serial, block, values, nodes=[node])
        item.name = ", ".join(filter(None, map(self.names.of, values)))
        item.in_body = self.owner is not None
        block.children.append(item)
        for value in values:
            if role != "op" or value not in self.fed:
                self.links[value] = Link(item, value.shape, value)
        return item
