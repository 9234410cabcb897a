"""What `export_onnx` writes beyond single ops, and what it refuses."""

import numpy as np
import pytest

import nbflow as nf

onnx = pytest.importorskip("onnx")
RANDOM = np.random.default_rng(0)


def test_a_trained_model_travels_with_its_weights_names_and_statistics(runtime, tmp_path):
    net = nf.nn.Sequential(
        *(nf.nn.Conv2D(1, 4, 3), nf.nn.BatchNorm(4), nf.relu, nf.nn.Flatten()),
        *(nf.nn.Dropout(keep_prob=0.5), nf.nn.Dense(16, 2)),
    )
    x = nf.placeholder(("batch", 1, 4, 4), name="ภาพ <b>")
    logits, images = net(x), RANDOM.normal(size=(6, 1, 4, 4)).astype("float32")
    with nf.Session("reference") as session:
        updates = nf.optim.SGD(0.1).updates(nf.mean(nf.square(logits - 1)))
        session.run([], {x: images}, updates=updates, training=True)
        expected = session.run(logits, {x: images})
        nf.export_onnx(path := tmp_path / "new" / "net.onnx", {"logits": logits}, session)
        with pytest.raises(nf.NbflowError, match="session"):
            nf.export_onnx(tmp_path / "untrained.onnx", {"logits": logits})
    np.testing.assert_allclose(runtime(path, images)[0], expected, atol=1e-5)
    written = {node.op_type for node in onnx.load(path).graph.node}
    assert "Conv" in written
    assert "RandomUniformLike" not in written
    model = nf.import_onnx(path)
    assert model.inputs["ภาพ <b>"].shape == ("batch", 1, 4, 4)
    trainable = [{k: v.trainable for k, v in d.items()} for d in (model.variables, net.variables())]
    assert trainable[0] == trainable[1]
    assert not (tmp_path / "untrained.onnx").exists()


@pytest.mark.parametrize("layer", [nf.nn.LSTM, nf.nn.GRU])
def test_a_recurrent_layer_runs_at_any_batch_and_length(layer, runtime, tmp_path):
    x = nf.placeholder((None, "time", 3))
    y = nf.nn.MultiHeadAttention(4, 2)(layer(3, 4)(x))
    nf.export_onnx(tmp_path / "m.onnx", {"y": y})
    for shape in (1, 1, 3), (3, 7, 3):
        data = RANDOM.normal(size=shape).astype("float32")
        expected = nf.run(y, {x: data})
        np.testing.assert_allclose(runtime(tmp_path / "m.onnx", data)[0], expected, atol=1e-5)


def test_names_that_collide_are_kept_apart(runtime, tmp_path):
    a, b = nf.placeholder((), name="x"), nf.placeholder((), name="x")
    w = nf.variable(3.0, name="x")
    total = a - b * w
    nf.export_onnx(tmp_path / "m.onnx", {"x": total, "again": total, "a": a, "w": w})
    assert runtime(tmp_path / "m.onnx", *(np.array(n, "f") for n in (7, 1))) == [4, 4, 7, 3]


@pytest.mark.parametrize("floats", ["float32", "float64"])
def test_ops_that_are_spelled_out_keep_their_digits_at_the_extremes(floats, runtime, tmp_path):
    x = nf.placeholder(("n",), floats)
    functions = [nf.expm1, nf.log1p, nf.sinh, nf.erf, nf.arctan, nf.isinf, nf.isnan]
    outputs = [*(f(x) for f in functions), x % -2, x // 0.25, nf.arctan2(1, x)]
    nf.export_onnx(tmp_path / "m.onnx", {str(n): y for n, y in enumerate(outputs)})
    data = np.array([0, 1e-12, -0.75, -1, 5.5, 40, -40, np.inf, -np.inf, np.nan], floats)
    expected = nf.Session("reference").run(outputs, {x: data})
    for got, wanted in zip(runtime(tmp_path / "m.onnx", data), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=100 * np.finfo(floats).eps)


def test_users_ops_are_inlined_or_all_listed(runtime, tmp_path):
    first, second = nf.numpy_op("first", np.sort), nf.numpy_op("exp", np.exp)
    doubled = nf.custom_gradient(lambda x: (2 * x, first))
    x, path = nf.placeholder((2, 2)), tmp_path / "m.onnx"
    nf.export_onnx(path, {"y": doubled(x)})
    looped = nf.scan(lambda carry, row: (carry, second(row)), 0.0, first(x))[1]
    with pytest.raises(nf.FormatError, match=r"(?s)  first  test_export.py, line.*\n  exp  "):
        nf.export_onnx(path, {"y": looped})
    assert runtime(path, np.ones((2, 2), "f"))[0].tolist() == [[2, 2], [2, 2]]


def test_weights_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("nbflow.formats.onnx.exporting.model.MOST_BYTES", 39)
    with pytest.raises(nf.FormatError, match="has 40 bytes"):
        nf.export_onnx(tmp_path / "m.onnx", {"w": nf.variable(np.ones(10))})


@pytest.mark.parametrize("outputs", [nf.ones(2), {}, {"y": 1.0}, {0: nf.ones(2)}])
def test_other_outputs_than_a_dict_of_tensors_are_explained(outputs, tmp_path):
    with pytest.raises(nf.GraphError, match="for example"):
        nf.export_onnx(tmp_path / "m.onnx", outputs)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_a_cast_saturates_in_the_file_too(runtime, tmp_path, dtype):
    data, x = np.float32([-1e30, -1.5, 2.9, 300, 1e30, np.nan, np.inf]), nf.placeholder((7,))
    nf.export_onnx(tmp_path / "m.onnx", {"y": nf.cast(x, dtype)})
    (got,) = runtime(tmp_path / "m.onnx", data)
    np.testing.assert_array_equal(got, nf.run(nf.cast(x, dtype), {x: data}), strict=True)
