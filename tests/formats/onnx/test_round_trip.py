"""Every row of the op table and its gradient, through onnxruntime and back into nbflow."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.ir.traversal import ordered
from tests.ops.table import ROWS

TOLERANCE = {"float32": 3e-5, "float64": 1e-9}


def exported(row, floats, path):
    xs, y = row.build(floats)
    outputs = {"y": y}
    if y.dtype.kind == "f":
        slopes = nf.grad(nf.sum(y * y), [x for x in xs if x.dtype.kind == "f"])
        outputs |= {f"slope {n}": slope for n, slope in enumerate(slopes)}
    # An input that only lends its size to an output has to be in the model too.
    outputs |= {f"input {n}": x for n, x in enumerate(xs) if x.node not in ordered([y])}
    nf.export_onnx(path, outputs)
    return xs, list(outputs.values())


def assert_same(results, expected, row, floats):
    for got, wanted in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if not row.random:
            scale = np.abs(wanted.astype(float)).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCE[floats] * scale)


@pytest.mark.parametrize("floats", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", [row for row in ROWS if row.onnx], ids=lambda row: row.name)
def test_a_row_survives_the_round_trip(row, floats, runtime, tmp_path):
    xs, outputs = exported(row, floats, path := tmp_path / "row.onnx")
    model = nf.import_onnx(path)
    with nf.Session("reference") as session:
        for n in (1, 5):
            arrays = row.arrays(n, floats)
            expected = session.run(outputs, dict(zip(xs, arrays, strict=True)))
            assert_same(runtime(path, *arrays), expected, row, floats)
            feeds = dict(zip(model.inputs.values(), arrays, strict=True))
            assert_same(session.run(list(model.outputs.values()), feeds), expected, row, floats)
