"""Losses and metrics. Each is a scalar: the mean over the examples."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Value
from nbflow.ir.messages import explain, lines_of, name_of, shape_error, warn
from nbflow.ir.types import Array, Type, as_dtype
from nbflow.ops.algebra import reductions
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.promotion import cast, promote
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.activations import softplus
from nbflow.ops.elementwise.arithmetic import square
from nbflow.ops.elementwise.clipping import clip
from nbflow.ops.elementwise.elementary import log
from nbflow.ops.elementwise.logic import equal, where
from nbflow.ops.families import composite
from nbflow.ops.neural.softmax import log_softmax, log_softmax_of_array, softmax, softmax_op
from nbflow.ops.shapes.gather_scatter import in_range
from nbflow.ops.shapes.views import expand_dims


def one_hot(labels: Any, depth: dims.Dim, dtype: Any = None) -> Tensor:
    """Class ids (...) as rows (..., depth) with a 1 at the class."""
    depth = dims.as_dim(depth)
    return _indicators(_class_ids("one_hot", as_tensor(labels), depth), depth, as_dtype(dtype))


def _class_ids(op: str, labels: Tensor, classes: dims.Dim) -> Tensor:
    if labels.dtype.kind == "f":
        remedy = 'Give the placeholder the type "int64"; whole floats can still be fed to it.'
        raise DTypeError(explain(f"{op} needs integer class ids", [labels], remedy, types=True))
    return in_range(labels, classes, op, "label")


def _indicators(ids: Tensor, classes: dims.Dim, dtype: Any) -> Tensor:
    return cast(equal(expand_dims(ids, -1), iota_op(size=classes)), dtype)


def _require_labels(op: str, logits: Value, labels: Value) -> None:
    expected = logits.shape if labels.ndim == logits.ndim else logits.shape[:-1]
    if dims.agree_shapes(expected, labels.shape) is None:
        raise shape_error(
            f"{op} needs one label for each row of logits",
            [logits, labels],
            f"Give class ids of shape {dims.show(logits.shape[:-1])}, or distributions of shape "
            f"{dims.show(logits.shape)}.",
        )


def _logits_and_labels(op: str, logits: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Float logits, with either checked class ids or distributions of the logits' type."""
    (logits,) = promote(op, [logits], "float")
    classes = logits.shape[one_axis(op, logits, -1)]
    given = as_tensor(labels)
    _require_labels(op, logits, given)
    if given.ndim == logits.ndim:
        return logits, promote(op, [logits, labels])[1]
    return logits, _class_ids(op, given, classes)


def _targets(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.ndim == logits.ndim:
        return labels
    return _indicators(labels, logits.shape[-1], logits.dtype)


def _infer_cross_entropy(logits: Value, labels: Value) -> Type:
    _require_labels("softmax_cross_entropy", logits, labels)
    return Type((), logits.dtype)


def _cross_entropy(logits: Array, labels: Array) -> Any:
    if labels.ndim < logits.ndim:
        labels = labels[..., None] == np.arange(logits.shape[-1])
    terms = np.where(labels == 0, 0, labels * log_softmax_of_array(logits, -1))
    return -terms.sum() / np.prod(logits.shape[:-1])


def _expand_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    targets = _targets(logits, labels)
    # A class that is masked with -inf and is not the target adds nothing, although 0 * -inf is NaN.
    terms = where(equal(targets, 0), 0, targets * log_softmax(logits))
    return -reductions.mean(reductions.sum(terms, -1))


def _vjp_cross_entropy(g: Tensor, y: Tensor, logits: Tensor, labels: Tensor) -> tuple[Any, Any]:
    share = g / dims.count(logits.shape[:-1])
    if labels.ndim < logits.ndim:
        return share * (softmax(logits) - _targets(logits, labels)), None
    mass = reductions.sum(labels, -1, keepdims=True)
    return share * (mass * softmax(logits) - labels), -share * log_softmax(logits)


softmax_cross_entropy_op = composite(
    "softmax_cross_entropy",
    infer=_infer_cross_entropy,
    reference=_cross_entropy,
    expand=_expand_cross_entropy,
    vjp=_vjp_cross_entropy,
)


def softmax_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """The cross-entropy of `softmax(logits)` (..., classes) with class ids or distributions."""
    logits, labels = _logits_and_labels("softmax_cross_entropy", logits, labels)
    if logits.node.op is softmax_op:
        warn(
            f"softmax_cross_entropy applies the softmax itself, but {name_of(logits)} is already "
            f"the output of one.\n{lines_of([logits])}\nPass the logits from before the softmax."
        )
    return softmax_cross_entropy_op(logits, labels)


def _alike(op: str, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Floats of one shape. Broadcasting (N, 1) against (N,) would compare all pairs."""
    prediction, target = promote(op, [prediction, target], "float")
    if target.ndim and dims.agree_shapes(prediction.shape, target.shape) is None:
        raise shape_error(
            f"{op} needs a prediction and a target of one shape",
            [prediction, target],
            "Reshape one of them, as in nf.reshape(target, prediction.shape).",
        )
    return prediction, target


def mean_squared_error(prediction: Any, target: Any) -> Tensor:
    """The mean of `(prediction - target) ** 2` over all elements. The shapes have to be equal."""
    prediction, target = _alike("mean_squared_error", prediction, target)
    return reductions.mean(square(prediction - target))


def sigmoid_cross_entropy(logits: Any, targets: Any) -> Tensor:
    """The mean binary cross-entropy of `sigmoid(logits)` with targets from 0 to 1, of one shape."""
    logits, targets = _alike("sigmoid_cross_entropy", logits, targets)
    return reductions.mean(targets * softplus(-logits) + (1 - targets) * softplus(logits))


def categorical_cross_entropy(probs: Any, targets: Any, eps: float = 1e-7) -> Tensor:
    """`-sum(targets * log(clip(probs, eps, 1 - eps)))`, over the number of examples.

    If `probs` is a softmax over the last axis, the gradient goes straight to its logits, as
    `(probs - targets) / N`. So an example that is wrong beyond the clip still learns.
    """
    probs, labels = _logits_and_labels("categorical_cross_entropy", probs, targets)
    terms = log(clip(probs, eps, 1 - eps))
    if probs.node.op is softmax_op and probs.node.attrs["axis"] == probs.ndim - 1:
        terms = with_slope_of(terms, log_softmax(probs.node.inputs[0]))
    return -reductions.mean(reductions.sum(_targets(probs, labels) * terms, -1))


with_slope_of = composite(
    "with_slope_of",
    reference=lambda x, other: x,
    expand=lambda x, other: x,
    vjp=lambda g, y, x, other: (None, g),
)
"""The value of its first operand, with the gradient of the second."""


def accuracy(logits: Any, labels: Any) -> Tensor:
    """The share of examples whose largest logit is at their class."""
    logits, labels = _logits_and_labels("accuracy", logits, labels)
    classes = reductions.argmax(labels, -1) if labels.ndim == logits.ndim else labels
    return reductions.mean(cast(equal(reductions.argmax(logits, -1), classes), logits.dtype))
