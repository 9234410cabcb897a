"""Functions from graph to graph: derivatives and control flow. Start at `gradients.py`."""

from nbflow.transforms.branches import cond
from nbflow.transforms.custom import custom_gradient
from nbflow.transforms.gradients import grad
from nbflow.transforms.jacobians import hessian, hvp, jacobian
from nbflow.transforms.numpy_ops import numpy_op
from nbflow.transforms.scans import scan
from nbflow.transforms.whiles import while_loop

__all__ = [
    "cond",
    "custom_gradient",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "numpy_op",
    "scan",
    "while_loop",
]
