"""`Resident`: the handle of a feed that stays on a device."""

from __future__ import annotations

import numpy as np

from nbflow.ir import origin
from nbflow.ir.types import Array, DType
from nbflow.ops.core.sources import variable_op
from nbflow.ops.core.tensor import Variable

IN_PLACE_BYTES = 16 << 20
"""A larger one is read where it is, by a plan of its own. A smaller one is copied into a plan."""


class Resident:
    """What `Session.put` returns. It can be fed like the array that it was made from.

    It is a hidden variable, so it is charged to its device and follows every change of set-up.
    """

    def __init__(self, array: Array, device: str | None) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype: DType = array.dtype
        self.nbytes = array.nbytes
        with origin.within(device=device, scope=(), cell=None):
            nothing = np.broadcast_to(np.zeros((), array.dtype), array.shape)
            variable = variable_op(value=nothing, trainable=False, follows=True)
        assert isinstance(variable, Variable)
        self.variable = variable
        self.variable.label = "put"
        self.conversions: dict[DType, Resident] = {}
        """The same data in the types of the tensors that it has been fed to."""

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.shape} {self.dtype} on a device>"
