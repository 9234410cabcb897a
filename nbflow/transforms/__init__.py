"""Functions from graph to graph: derivatives and control flow. Start at `gradients.py`."""

from nbflow.ir import habits
from nbflow.transforms.control.branches import cond
from nbflow.transforms.control.scans import scan
from nbflow.transforms.control.whiles import while_loop
from nbflow.transforms.custom import custom_gradient
from nbflow.transforms.gradients import grad
from nbflow.transforms.inspection import inspect
from nbflow.transforms.jacobians import hessian, hvp, jacobian
from nbflow.transforms.mapping import vmap
from nbflow.transforms.numpy_ops import numpy_op
from nbflow.transforms.recomputation import recompute
from nbflow.transforms.substitution import substitute
from nbflow.transforms.tangents import jvp

__all__ = [
    "cond",
    "custom_gradient",
    "grad",
    "hessian",
    "hvp",
    "inspect",
    "jacobian",
    "jvp",
    "numpy_op",
    "recompute",
    "scan",
    "substitute",
    "vmap",
    "while_loop",
]

for _name in __all__:
    globals()[_name] = habits.with_advice(globals()[_name])
    globals()[_name].__module__ = __name__  # where pickle finds it
