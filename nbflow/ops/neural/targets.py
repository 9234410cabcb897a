"""What losses and metrics check: shapes, the order of arguments, ranges and activations."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims, scalar
from nbflow.ir.errors import DTypeError, FeedError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.habits import misfit
from nbflow.ir.messages import explain, lines_of, name_of, shape_error, warn
from nbflow.ir.traversal import ordered
from nbflow.ir.types import INT64
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.promotion import cast, cast_op, promote
from nbflow.ops.core.record import TensorOp, unlifted
from nbflow.ops.core.sources import as_tensor, placeholder_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.ops.elementwise.activations import sigmoid
from nbflow.ops.elementwise.arithmetic import multiply
from nbflow.ops.elementwise.logic import not_equal, where
from nbflow.ops.families import check
from nbflow.ops.neural.softmax import log_softmax_op, softmax_op
from nbflow.ops.shapes.gather_scatter import in_range

_ROUNDING = 1e-3
"""How far a probability may lie outside [0, 1]."""

_REMEDIES = {
    "target": (
        "Divide pixels by 255, and turn labels of -1 and 1 into 0 and 1. Class ids have one axis "
        "fewer than the logits. The prediction is the first argument, and the target the second. "
        'To weight examples, multiply the losses of reduction="none".'
    ),
    "probability": "For logits, use nf.softmax_cross_entropy.",
    "sum of one example's targets": (
        "For several labels on one example, give each logit an axis of its own: "
        "nf.accuracy(logits[..., None], targets[..., None])."
    ),
}


def _not_a_probability(node: Node, element: float) -> FeedError:
    user, what = node.attrs["user"], node.attrs["what"]
    return FeedError(
        f"{user} needs values from 0 to 1, but was given {element:.6g} as a {what}, in "
        f"{name_of(node.inputs[0])}.\n  {node.origin}\n{lines_of(node.inputs)}\n{_REMEDIES[what]}"
    )


def _is_probability(x: Any, user: str, what: str) -> Any:
    """NaN passes, so that a run that diverges is explained as that."""
    return ~((x < -_ROUNDING) | (x > 1 + _ROUNDING))


probabilities = check(
    "probabilities", reference=_is_probability, scalar=_is_probability, fault=_not_a_probability
)
"""`x`. If it leaves [0, 1], the step fails in the name of the op `user`."""

weighted_probabilities = check(
    "weighted_probabilities",
    reference=lambda x, **attrs: _is_probability(x, **attrs) | ((x > 1) & (np.floor(x) < x)),
    scalar=lambda x, **attrs: _is_probability(x, **attrs) | ((x > 1) & (scalar.floor(x) < x)),
    fault=_not_a_probability,
)
"""The same for targets that may be weighted: above 1, only class ids and pixels are refused."""


def class_ids(op: str, labels: Tensor, classes: dims.Dim) -> Tensor:
    """`labels` as int64, with a check that each is a class."""
    _require_integers(op, labels)
    return in_range(labels, classes, op, "label")


def _require_integers(op: str, labels: Tensor) -> None:
    if labels.dtype.kind == "f":
        remedy = 'Give the placeholder the type "int64"; whole floats can still be fed to it.'
        raise DTypeError(explain(f"{op} needs integer class ids", [labels], remedy, types=True))


def without_ignored(
    op: str, labels: Tensor, ignore_index: int | None
) -> tuple[Tensor, Tensor | None]:
    """`labels` with 0 in the place of `ignore_index`, and where they count if that is given."""
    if ignore_index is None:
        return labels, None
    if not hasattr(ignore_index, "__index__"):
        raise misfit(f"{op} needs a whole number as ignore_index, not {ignore_index!r}")
    _require_integers(op, labels)
    counted = not_equal(cast(labels, INT64), int(ignore_index))
    return where(counted, labels, 0), counted


def require_labels(op: str, logits: Value, labels: Value) -> None:
    """Refuse labels unless they are one class id or one distribution for each row of logits."""
    expected = logits.shape if labels.ndim == logits.ndim else logits.shape[:-1]
    classes_second = expected != labels.shape == logits.shape[:1] + logits.shape[2:]
    dynamic = any(isinstance(dim, dims.Size) for dim in labels.shape[1:])
    if dims.agree_shapes(expected, labels.shape) is None or (classes_second and dynamic):
        remedy = (
            f"Give class ids of shape {dims.show(logits.shape[:-1])}, or distributions of shape "
            f"{dims.show(logits.shape)}."
        )
        if classes_second:
            remedy = "The classes go on the last axis: write nf.moveaxis(logits, 1, -1)."
        raise shape_error(f"{op} needs one label for each row of logits", [logits, labels], remedy)


def logits_and_labels(
    op: str,
    logits: Any,
    labels: Any,
    ignore_index: int | None = None,
    in_bounds: TensorOp = probabilities,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Float logits, checked class ids or distributions, and the examples that count, if not all."""
    given = as_tensor(labels)
    require_order(op, as_tensor(logits), given)
    (logits,) = promote(op, [logits], "float")
    classes = logits.shape[one_axis(op, logits, -1)]
    require_labels(op, logits, given)
    if given.ndim < logits.ndim:
        ids, counted = without_ignored(op, given, ignore_index)
        return logits, class_ids(op, ids, classes), counted
    if ignore_index is not None:
        rule = f"{op} needs class ids for ignore_index"
        raise shape_error(rule, [logits, given], "With distributions, leave a row at zeros.")
    return logits, in_bounds(promote(op, [logits, labels])[1], user=op, what="target"), None


def require_order(op: str, prediction: Tensor, target: Tensor) -> None:
    """Notice Keras's order of arguments, in which the target comes first."""
    order = f"{op} takes the prediction first and the target second"
    if prediction.dtype.kind != "f" == target.dtype.kind and prediction.ndim + 1 == target.ndim:
        raise shape_error(order, [prediction, target], "Swap the two arguments.")
    source = _behind_views(prediction).node
    is_data = source.op is placeholder_op or source.origin.call == "one_hot"
    if is_data and target.node.inputs and _is_learnt(target):
        warn(
            f"{order}, but {name_of(prediction)} is data and {name_of(target)} is learnt.\n"
            f"{lines_of([prediction, target])}\nSwap the two arguments."
        )


def _is_learnt(x: Tensor) -> bool:
    outputs = (node.outputs[0] for node in ordered([x]))
    return any(isinstance(y, Variable) and y.trainable for y in outputs)


def _behind_views(x: Value) -> Value:
    while x.node.op is cast_op or x.node.op.kind in (Kind.VIEW, Kind.WINDOW, Kind.CHECK):
        x = x.node.inputs[0]
    return x


def activations(x: Value) -> list[Value]:
    """The results of the softmaxes and sigmoids that lead straight to `x`, the last one first."""
    found = []
    while True:
        x = _behind_views(x)
        op = unlifted(x.node.op)
        dropped = op is multiply and x.node.origin.call == "dropout"
        if op in (softmax_op, sigmoid):
            found.append(x)
        elif not dropped and op is not log_softmax_op:  # whose result can serve as logits
            return found
        x = x.node.inputs[0]


def notice_activations(op: str, prediction: Tensor, own: str = "") -> None:
    """Warn if an activation is applied twice on the way into a loss, which may apply its `own`."""
    found = activations(prediction)
    if own and found:
        name = unlifted(found[0].node.op).name
        warn(
            f"{op} applies the {own} itself, but {name_of(found[0])} is already the output of a "
            f"{name}.\n{lines_of(found[:1])}\nPass the logits from before the {name}."
        )
    elif len(found) > 1:
        outer, inner = (unlifted(x.node.op).name for x in found[:2])
        warn(
            f"{op} is given the {outer} of what is already the output of a {inner}.\n"
            f"{lines_of(found[1::-1])}\nLeave one of them out."
        )
