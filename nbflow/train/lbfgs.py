"""Full-batch training with SciPy's L-BFGS."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import optimize
from threadpoolctl import threadpool_limits

from nbflow.ir.errors import NonFiniteError
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.optim.optimizer import trainable_gradients
from nbflow.runtime.session import Session, default_session


def lbfgs(
    loss: Tensor,
    feeds: Mapping[Tensor, Any] | None = None,
    *,
    steps: int = 500,
    memory: int = 30,
    variables: Any = None,
    session: Session | None = None,
) -> list[float]:
    """Minimise `loss` on one batch for up to `steps` steps, and return the loss after each.

    It estimates the curvature from the last `memory` gradients, and so needs a smooth loss without
    dropout; float64 helps. The variables end at the last point accepted, after an interrupt too.

    >>> w = nf.variable(0.0, "float64")
    >>> losses = nf.lbfgs((w - 3) ** 2, steps=10)
    >>> round(float(nf.run(w)), 6)
    3.0
    """
    session = session or default_session()
    gradients = trainable_gradients(loss, variables)
    step = session.compile([loss, list(gradients.values())])
    cuts = np.cumsum([variable.initial.size for variable in gradients])[:-1]

    def move_to(point: Array) -> None:
        pairs = zip(gradients, np.split(point, cuts), strict=True)
        session.write({variable: part.reshape(variable.sizes) for variable, part in pairs})

    def evaluate(point: Array) -> tuple[float, Array]:
        move_to(point)
        value, slopes = step(feeds)
        return value.item(), _joined(slopes)

    accepted, losses = _joined(session.read(gradients)), []

    def accept(intermediate_result: Any) -> None:
        accepted[:] = intermediate_result.x
        losses.append(float(intermediate_result.fun))

    if not all(np.isfinite(part).all() for part in evaluate(accepted)):
        raise NonFiniteError(
            f"L-BFGS cannot start, because {name_of(loss)} or its gradient is not finite.\n"
            f"{lines_of([loss])}\nOne step of nf.Trainer names the node at which that begins."
        )
    # Its own tests for convergence are absolute, and would stop a small loss far too early.
    options = {"maxiter": steps, "maxfun": 25 * steps, "maxcor": memory, "ftol": 0, "gtol": 0}
    try:
        with threadpool_limits(1, "blas"):  # spinning BLAS threads would take the step's cores
            start = accepted.copy()
            optimize.minimize(
                evaluate, start, jac=True, method="L-BFGS-B", callback=accept, options=options
            )
    finally:
        move_to(accepted)
    return losses


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)
