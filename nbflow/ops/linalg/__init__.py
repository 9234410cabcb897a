"""`nf.linalg`: NumPy's linear algebra, on stacks of matrices. Start at `solving.py`."""

from nbflow.ops.core.record import one_call
from nbflow.ops.linalg.decompositions import cholesky, eigh, qr, svd
from nbflow.ops.linalg.lapack import LinAlgError
from nbflow.ops.linalg.solving import det, inv, slogdet, solve, solve_triangular

__all__ = [
    "LinAlgError",
    "cholesky",
    "det",
    "eigh",
    "inv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
]

for _name in set(__all__) - {"LinAlgError"}:
    globals()[_name] = one_call(globals()[_name], __name__)
