"""`EMA`: exponential moving averages of weights."""

from __future__ import annotations

import weakref
from typing import Any

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import name_of
from nbflow.ops.core.tensor import Variable
from nbflow.optim.optimizer import Updates, listed_variables
from nbflow.optim.settings import setting
from nbflow.runtime.session import Session, default_session

averaged: weakref.WeakKeyDictionary[Variable, Variable] = weakref.WeakKeyDictionary()
"""For each average, the variable that it follows."""


class EMA:
    """Averages that follow `variables`: each update keeps the share `decay` of the old average.

    They start at the variables' values in `session`. Of a module, the trainable variables are
    averaged. `Trainer(updates=ema.updates())` moves them towards the weights that each step leaves.

    >>> w = nf.variable(0.0)
    >>> ema = nf.optim.EMA(w, decay=0.5)
    >>> trainer = nf.Trainer(-w, nf.optim.SGD(1.0), updates=ema.updates(), quiet=True)
    >>> history = trainer.fit(steps=2)
    >>> float(nf.run(nf.substitute(10 * w, ema.averages)))
    12.5
    """

    def __init__(self, variables: Any, decay: float, *, session: Session | None = None) -> None:
        self.decay = setting("decay", decay, below=1)
        floats = [v for v in listed_variables(variables) if v.dtype.kind == "f"]
        chosen = [v for v in floats if v.trainable] or floats
        if not chosen:
            raise GraphError("EMA has no float variable to average. Give it a module or variables.")
        self.averages: dict[Variable, Variable] = {}
        """Each variable's average, for `nf.substitute`."""
        for variable, value in zip(
            chosen, (session or default_session()).read(chosen), strict=True
        ):
            with origin.within(device=variable.node.origin.device):
                average = ops.variable(value, variable.dtype, trainable=False)
            average.label = f"{name_of(variable)}.average"
            self.averages[variable], averaged[average] = average, variable

    def updates(self) -> Updates:
        """The next value of each average, for a step."""
        updates: Updates = {}
        for variable, average in self.averages.items():
            with origin.within(role="update", device=variable.node.origin.device):
                updates[average] = average + (1 - self.decay) * (variable - average)
        return updates

    def __repr__(self) -> str:
        return f"<EMA of {len(self.averages)} variables, decay={self.decay:g}>"
