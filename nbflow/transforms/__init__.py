"""Functions from graph to graph: derivatives and control flow. Start at `gradients.py`."""

from nbflow.transforms.branches import cond
from nbflow.transforms.custom import custom_gradient
from nbflow.transforms.gradients import grad
from nbflow.transforms.inspection import inspect
from nbflow.transforms.jacobians import hessian, hvp, jacobian
from nbflow.transforms.mapping import vmap
from nbflow.transforms.numpy_ops import numpy_op
from nbflow.transforms.recomputation import recompute
from nbflow.transforms.scans import scan
from nbflow.transforms.substitution import substitute
from nbflow.transforms.tangents import jvp
from nbflow.transforms.whiles import while_loop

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
