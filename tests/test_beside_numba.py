"""numba and nbflow share one copy of LLVM in a process, as on Colab. Neither spoils the other."""

import subprocess
import sys

import pytest

PARTS = {
    "numba": """
import numba, numpy as np
assert numba.njit(lambda a: np.sin(a).sum())(np.zeros(9)) == 0
""",
    "nbflow": """
import nbflow as nf, numpy as np
x = nf.placeholder((9,), "float64")
assert nf.Session("cpu").run(nf.sum(nf.cos(x)), {x: np.zeros(9)}) == 9
""",
}


@pytest.mark.parametrize("order", ["numba nbflow numba", "nbflow numba nbflow"])
def test_both_compile_in_either_order(order, tmp_path, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setenv("NBFLOW_CACHE", str(tmp_path))
    subprocess.run([sys.executable, "-c", "".join(map(PARTS.get, order.split()))], check=True)
