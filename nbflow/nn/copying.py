"""How `copy.deepcopy` and `pickle` treat variables, tensors and ops.

A variable holds only its first value, so a plain copy of a trained module would be untrained. Its
copy starts from the value in the default session instead. Ops are compared by identity, so they
travel by name.
"""

from __future__ import annotations

import copyreg
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Node, Op, Value
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import default_session


def register() -> None:
    """Tell `copyreg`, which serves both `copy` and `pickle`."""
    copyreg.pickle(Variable, _reduce_variable)
    copyreg.pickle(Tensor, lambda x: (_output, (x.node, x.position, x.label)))
    copyreg.pickle(Node, lambda node: (_node, (node.op, node.inputs, dict(node.attrs))))
    kinds: list[type[Op]] = [Op]
    for kind in kinds:
        copyreg.pickle(kind, _reduce_op)
        kinds += kind.__subclasses__()


def _reduce_variable(variable: Variable) -> Any:
    try:
        (value,) = default_session().read([variable])
    except GraphError as error:
        raise GraphError(
            f"A copy takes its weights from the default session, but {name_of(variable)} has been "
            f"trained in another.\n{lines_of([variable])}\nUse nf.save(path, net, session), and "
            "nf.load into a new model."
        ) from error
    trainable, device = variable.node.attrs["trainable"], variable.node.origin.device
    return _variable, (value, variable.label, trainable, variable.frozen, device)


def _reduce_op(op: Op) -> Any:
    if getattr(ops, op.name, None) is op:
        return _global, (ops.__name__, op.name)
    for path, module in list(sys.modules.items()):
        for name, value in vars(module).items() if path.startswith("nbflow.") else ():
            if value is op:
                return _global, (path, name)
    return object.__reduce_ex__(op, 2)  # a user's own


# Pickles name the functions below, so their names and arguments have to stay.


def _variable(
    value: Array, label: str | None, trainable: bool, frozen: bool, device: str | None
) -> Variable:
    with origin.within(device=device):
        variable = ops.variable(value, value.dtype, label, trainable)
    variable.frozen = frozen
    return variable


def _node(op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Node:
    return Node(op, inputs, attrs)


def _output(node: Node, position: int, label: str | None) -> Any:
    node.outputs[position].label = label
    return node.outputs[position]


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
