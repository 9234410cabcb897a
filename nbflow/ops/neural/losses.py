"""Losses and metrics. By default each is a scalar: the mean over the examples."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbflow.ir import dims, origin, scalar
from nbflow.ir.graph import Value
from nbflow.ir.habits import misfit
from nbflow.ir.messages import explain, shape_error, warn
from nbflow.ir.types import Array, Type, as_dtype
from nbflow.ops.algebra import reductions
from nbflow.ops.core.promotion import cast, promote
from nbflow.ops.core.sources import as_tensor, constant, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.activations import sigmoid, softplus
from nbflow.ops.elementwise.arithmetic import multiply, square
from nbflow.ops.elementwise.clipping import clip
from nbflow.ops.elementwise.elementary import exp, log
from nbflow.ops.elementwise.logic import equal, isinf, where
from nbflow.ops.families import Elementwise, composite, elementwise
from nbflow.ops.neural import targets as checks
from nbflow.ops.neural.softmax import log_softmax, log_softmax_of_array, softmax_op
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.ops.shapes.views import expand_dims


def one_hot(labels: Any, depth: dims.Dim, dtype: Any = None) -> Tensor:
    """Class ids (...) as rows (..., depth) with a 1 at the class.

    >>> nf.run(nf.one_hot([2, 0], 3)).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    depth = dims.as_dim(depth)
    ids = checks.class_ids("one_hot", as_tensor(labels), depth)
    return cast(_is_class(ids, depth), as_dtype(dtype))


def _is_class(ids: Tensor, classes: dims.Dim) -> Tensor:
    """A comparison with a count, which kernels compute in passing and never store."""
    return equal(expand_dims(ids, -1), iota_op(size=classes))


def _distributions(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    classes = logits.shape[-1]
    wanted = (
        labels if labels.ndim == logits.ndim else cast(_is_class(labels, classes), logits.dtype)
    )
    if not smoothing:
        return wanted
    return wanted * (1 - smoothing) + smoothing / constant(classes, logits.dtype)


def _reduced(op: str, losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """One loss for each example, reduced. A mean divides by the sum of `weights`, if given."""
    if reduction not in ("mean", "sum", "none"):
        raise misfit(f'The reduction of {op} is "mean", "sum" or "none", not {reduction!r}')
    if reduction == "mean" and weights is None:
        return reductions.mean(losses)
    total = losses if reduction == "none" else reductions.sum(losses)
    if reduction != "mean":
        return total
    count = reductions.sum(weights)
    return total / where(equal(count, 0), 1, count)  # a batch of padding must not end a fit


weighted: Elementwise = elementwise(
    "weighted",
    "`weight * x`, but 0 for a weight of 0 even if x is infinite, as a masked class's logit is.",
    reference=lambda weight, x: np.where(weight == 0, 0, weight * x),
    scalar=lambda weight, x: scalar.select(scalar.equal(weight, 0), 0, weight * x),
    vjp=lambda g, y, weight, x: (g * where(equal(weight, 0) & isinf(x), 0, x), weighted(weight, g)),
)
weighted.expand = lambda weight, x: where(equal(weight, 0), 0, weight * x)  # for ONNX


def _has_long_rows(logits: Tensor) -> bool:
    """A short row is worked on in one kernel. A long one is read from memory for each reduction."""
    return isinstance(logits.shape[-1], int) and logits.shape[-1] > 4096


def _exponentials(logits: Tensor) -> Tensor:
    return exp(logits - reductions.max(logits, -1, keepdims=True))


def _total(logits: Tensor) -> Tensor:
    with origin.within(role="forward"):  # so that the compiler shares it between the two passes
        return reductions.sum(_exponentials(logits), -1, keepdims=True)


def _expand_softmax_again(logits: Tensor, *, axis: int) -> Tensor:
    if not _has_long_rows(logits):
        return softmax_op(logits, axis=axis)
    return _exponentials(logits) * (1 / _total(logits))


softmax_again = composite(
    "softmax_again",
    reference=lambda x, axis: np.exp(log_softmax_of_array(x, axis)),
    expand=_expand_softmax_again,
    vjp=softmax_op.vjp,
)
"""The softmax in a cross-entropy's gradient. It reuses the sum of a long row."""


def _infer_rows(logits: Value, labels: Value, smoothing: float = 0) -> Type:
    checks.require_labels("softmax_cross_entropy", logits, labels)
    return Type(logits.shape[:-1], logits.dtype)


def _rows(logits: Array, labels: Array, smoothing: float = 0) -> Any:
    if labels.ndim < logits.ndim:
        labels = (labels[..., None] == np.arange(logits.shape[-1])).astype(logits.dtype)
        labels = labels * (1 - smoothing) + smoothing / max(logits.shape[-1], 1)
    return -np.where(labels == 0, 0, labels * log_softmax_of_array(logits, -1)).sum(-1)


def _expand_rows(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    if labels.ndim == logits.ndim or not _has_long_rows(logits):
        wanted = _distributions(logits, labels, smoothing)
        return -reductions.sum(weighted(wanted, log_softmax(logits)), -1)
    at_label = reductions.sum(where(_is_class(labels, logits.shape[-1]), logits, 0), -1)
    if smoothing:
        at_label = at_label * (1 - smoothing) + smoothing * reductions.mean(logits, -1)
    return log(_total(logits)[..., 0]) - (at_label - reductions.max(logits, -1))


def _slopes(
    times_share: Callable[[Tensor], Tensor], logits: Tensor, labels: Tensor, smoothing: float = 0
) -> tuple[Any, Any]:
    """The gradients of the logits and the labels. `times_share` applies each row's gradient."""
    probs = softmax_again(logits, axis=logits.ndim - 1)
    if labels.ndim < logits.ndim:
        return times_share(probs - _distributions(logits, labels, smoothing)), None
    mass, logs = reductions.sum(labels, -1, keepdims=True), log_softmax(logits)
    masked = equal(labels, 0) & isinf(logs)
    return times_share(mass * probs - labels), times_share(where(masked, 0, -logs))


cross_entropy_rows = composite(
    "cross_entropy_rows",
    infer=_infer_rows,
    reference=_rows,
    expand=_expand_rows,
    # A row that does not count has the gradient 0, even if it is padding that holds NaN.
    vjp=lambda g, y, *xs, **attrs: _slopes(partial(weighted, g[..., None]), *xs, **attrs),
)
"""The cross-entropy of each row of logits. `smoothing` acts on class ids only."""

softmax_cross_entropy_op = composite(
    "softmax_cross_entropy",
    infer=lambda logits, labels: Type((), _infer_rows(logits, labels).dtype),
    reference=lambda logits, labels: _rows(logits, labels).sum() / np.prod(logits.shape[:-1]),
    expand=lambda logits, labels: reductions.mean(_expand_rows(logits, labels)),
    vjp=lambda g, y, logits, labels: _slopes(
        partial(multiply, g / dims.count(logits.shape[:-1])), logits, labels
    ),
)
"""The mean of `cross_entropy_rows`, as the one node with the textbook's gradient."""


def softmax_cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0,
    weight: Any = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of `softmax(logits)` (..., classes) with class ids or distributions.

    The options give PyTorch's values. Examples whose id is `ignore_index` do not count.
    `label_smoothing` spreads that share of each target evenly over the classes. `weight`
    (classes,) scales each class's terms, and a mean over class ids divides by their total weight.
    `reduction` is "mean", "sum" or "none". If no example counts, the mean is 0 and not NaN.

    >>> loss = nf.softmax_cross_entropy([[0.0, 0.0], [9.0, 1.0]], [1, -100], ignore_index=-100)
    >>> round(float(nf.run(loss)), 3)
    0.693
    """
    op = "softmax_cross_entropy"
    logits, labels, counted = checks.logits_and_labels(op, logits, labels, ignore_index)
    checks.notice_activations(op, logits, "softmax")
    _notice_one_class(op, logits)
    if not 0 <= label_smoothing <= 1:
        raise misfit(f"label_smoothing is a share from 0 to 1, not {label_smoothing}")
    if counted is None and weight is None and not label_smoothing and reduction == "mean":
        return softmax_cross_entropy_op(logits, labels)
    shares = None if counted is None else cast(counted, logits.dtype)
    weight = None if weight is None else _class_weights(op, logits, weight)
    if weight is None and labels.ndim < logits.ndim:
        losses = cross_entropy_rows(logits, labels, smoothing=float(label_smoothing))
    else:
        wanted = _distributions(logits, labels, label_smoothing)
        losses = cross_entropy_rows(logits, wanted * (1 if weight is None else weight), smoothing=0)
    if weight is not None and labels.ndim < logits.ndim:
        shares = gather_op(weight, labels) * (1 if shares is None else shares)
    return _reduced(op, losses if counted is None else where(counted, losses, 0), reduction, shares)


def _class_weights(op: str, logits: Tensor, weight: Any) -> Tensor:
    weight = promote(op, [logits, weight])[1]
    if dims.agree_shapes(weight.shape, logits.shape[-1:]) is None:
        remedy = 'To weight examples, multiply the losses of reduction="none".'
        raise shape_error(f"{op} needs one weight for each class", [logits, weight], remedy)
    return weight


def _notice_one_class(op: str, logits: Tensor) -> None:
    if logits.shape[-1] in (1, "batch"):
        remedy = "For one logit for each example, use nf.sigmoid_cross_entropy."
        warn(explain(f"{op} needs two classes or more on the last axis", [logits], remedy))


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


def mean_squared_error(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The mean of `(prediction - target) ** 2` over all elements. The shapes have to be equal.

    >>> nf.run(nf.mean_squared_error([1.0, 3.0], [1.0, 1.0], reduction="none")).tolist()
    [0.0, 4.0]
    """
    op = "mean_squared_error"
    prediction, target = _alike(op, prediction, target)
    checks.notice_activations(op, prediction)
    return _reduced(op, square(prediction - target), reduction)


def sigmoid_cross_entropy(logits: Any, targets: Any, *, reduction: str = "mean") -> Tensor:
    """The mean binary cross-entropy of `sigmoid(logits)` with targets from 0 to 1, of one shape.

    >>> round(float(nf.run(nf.sigmoid_cross_entropy([0.0], [1]))), 3)
    0.693
    """
    op = "sigmoid_cross_entropy"
    logits, targets = _alike(op, logits, targets)
    checks.require_order(op, logits, targets)
    checks.notice_activations(op, logits, "sigmoid")
    targets = checks.probabilities(targets, user=op, what="target")
    losses = weighted(targets, softplus(-logits)) + weighted(1 - targets, softplus(logits))
    return _reduced(op, losses, reduction)


def categorical_cross_entropy(
    probs: Any, targets: Any, eps: float = 1e-7, *, reduction: str = "mean"
) -> Tensor:
    """`-sum(targets * log(clip(probs, eps, 1 - eps)))`, over the number of examples.

    If `probs` is a softmax over the last axis, the gradient goes straight to its logits, as
    `(probs - targets) / N`. So an example that is wrong beyond the clip still learns.

    >>> round(float(nf.run(nf.categorical_cross_entropy([[0.5, 0.5]], [1]))), 3)
    0.693
    """
    op = "categorical_cross_entropy"
    probs, labels, _ = checks.logits_and_labels(
        op, probs, targets, None, checks.weighted_probabilities
    )
    checks.notice_activations(op, probs)
    _notice_one_class(op, probs)
    axis = probs.node.attrs["axis"] if probs.node.op is softmax_op else None
    if axis not in (None, probs.ndim - 1):
        warn(f"{op} has its classes on the last axis, but is given a softmax over axis {axis}.")
    if axis == probs.ndim - 1:
        terms = with_slope_of(log(clip(probs, eps, 1 - eps)), log_softmax(probs.node.inputs[0]))
    else:
        terms = log(clip(checks.probabilities(probs, user=op, what="probability"), eps, 1 - eps))
    return _reduced(op, -reductions.sum(_distributions(probs, labels) * terms, -1), reduction)


with_slope_of = composite(
    "with_slope_of",
    reference=lambda x, other: x,
    expand=lambda x, other: x,
    vjp=lambda g, y, x, other: (None, g),
)
"""The value of its first operand, with the gradient of the second."""


def accuracy(logits: Any, labels: Any, *, ignore_index: int | None = None) -> Tensor:
    """The share of examples whose largest logit is at their class.

    One column of logits (..., 1) is a binary classifier, which says 1 where its logit is positive,
    or where its sigmoid is above a half. Examples whose id is `ignore_index` do not count.

    >>> float(nf.run(nf.accuracy([[2.0, 1.0], [3.0, 0.0]], [0, 1])))
    0.5
    """
    op, scores, given = "accuracy", as_tensor(logits), as_tensor(labels)
    if scores.shape[-1:] == (1,):
        return _binary_accuracy(promote(op, [logits], "float")[0], given, ignore_index)
    if scores.ndim == given.ndim == 1:
        remedy = "For one logit for each example, write logits[:, None]."
        warn(explain("accuracy reads the last axis as the classes", [scores, given], remedy))
    logits, labels, counted = checks.logits_and_labels(op, logits, labels, ignore_index)
    if labels.ndim < logits.ndim:
        return _share_right(equal(reductions.argmax(logits, -1), labels), counted, logits.dtype)
    mass = reductions.sum(labels, -1)
    mass = checks.probabilities(mass, user=op, what="sum of one example's targets")
    right = equal(reductions.argmax(logits, -1), reductions.argmax(labels, -1))
    return _share_right(right & (mass > 0), None, logits.dtype)


def _binary_accuracy(logits: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    checks.require_order("accuracy", logits, labels)
    checks.require_labels("accuracy", logits, labels)
    found = checks.activations(logits)
    if found and found[0].node.op is not sigmoid:
        _notice_one_class("accuracy", logits)
    checks.notice_activations("accuracy", logits)
    labels = labels if labels.ndim == logits.ndim else expand_dims(labels, -1)
    labels, counted = checks.without_ignored("accuracy", labels, ignore_index)
    truth = checks.probabilities(cast(labels, logits.dtype), user="accuracy", what="target") > 0.5
    return _share_right(equal(logits > (0.5 if found else 0), truth), counted, logits.dtype)


def _share_right(right: Tensor, counted: Tensor | None, dtype: Any) -> Tensor:
    if counted is None:
        return reductions.mean(cast(right, dtype))
    return _reduced("accuracy", cast(right & counted, dtype), "mean", cast(counted, dtype))
