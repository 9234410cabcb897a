"""Files as users bring them, shape arithmetic, and what `import_onnx` refuses."""

import copy
import gzip
import io
import pickle
import sys

import numpy as np
import pytest

import nbflow as nf

onnx = pytest.importorskip("onnx")
DATA = np.random.default_rng(0).normal(size=(3, 6, 4)).astype("float32")


def parsed(graph, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {graph}'
    )


def dense():
    model = parsed("g (float[batch, 6, 4] x) => (float[batch, 6, 2] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((4, 2), "f"), "w"))
    return model


def output(source, data=DATA):
    model = nf.import_onnx(source)
    return nf.run(model.outputs["y"], {model.inputs["x"]: data})


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    content, path = dense().SerializeToString(), tmp_path / "my model.txt"
    path.write_bytes(content)
    for source in (dense(), content, io.BytesIO(content), path, str(path)):
        np.testing.assert_allclose(output(source), DATA @ np.ones((4, 2)), atol=1e-6)
    assert list(nf.import_onnx(path).variables) == ["w"]


def test_types_come_from_the_file_and_not_from_the_default():
    nf.set_default_float("float64")
    assert output(dense()).dtype == "float32"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "no graph"),
        (gzip.compress, "gzip"),
        (lambda whole: b"PK\x03\x04" + whole, "torch.onnx.export"),
        (lambda whole: b"version https://git-lfs", "git lfs pull"),
        (lambda whole: b"<!DOCTYPE html>", "web page"),
    ],
)
def test_a_file_that_is_no_model_is_explained(damage, message):
    with pytest.raises(nf.FormatError, match=message):
        nf.import_onnx(damage(dense().SerializeToString()))


def test_a_file_that_is_cut_anywhere_is_refused():
    model = dense()
    del model.opset_import[1]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(nf.FormatError):
            nf.import_onnx(whole[:length])


@pytest.mark.skipif(sys.platform == "win32", reason="It makes a symbolic link")
def test_external_weights_are_read_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = folder / "m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="w.data", size_threshold=0)
    np.testing.assert_array_equal(output(path), output(dense()))
    bare = onnx.load(path, load_external_data=False)
    with pytest.raises(nf.FormatError, match="pass import_onnx the model's path"):
        nf.import_onnx(bare)
    (folder / "w.data").rename(tmp_path / "w.data")
    (folder / "link.data").symlink_to(tmp_path / "w.data")
    (folder / "short.data").write_bytes(b"1234")
    for location in ("w.data", "../w.data", str(tmp_path / "w.data"), "link.data", "short.data"):
        bare.graph.initializer[0].external_data[0].value = location
        path.write_bytes(bare.SerializeToString())
        with pytest.raises(nf.FormatError, match="inside the model's own folder"):
            nf.import_onnx(path)


def test_all_unsupported_ops_are_listed_in_one_error():
    model = parsed("""g (float[2, 2] x, bool c) => (float y) {
        a = Det(x)  b = Det(x)  d = my.Thing(x)
        y = If(c) <then_branch = t () => (int64 z) { z = NonZero(x) },
                   else_branch = e () => (float z) { z = Abs(a) }> }""")
    with pytest.raises(nf.FormatError, match=r"Det: 2 nodes\s+NonZero: 1 node\s+my\.Thing: 1 "):
        nf.import_onnx(model)


def agrees_with_onnxruntime(model, data):
    onnxruntime = pytest.importorskip("onnxruntime")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": data})
    imported = nf.import_onnx(model)
    got = nf.Session("reference").run(imported.outputs["y"], {imported.inputs["x"]: data})
    np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)
    return imported


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax(x)"),
        (11, "s = ReduceSum <axes = [1], keepdims = 0> (x)  y = Unsqueeze <axes = [0]> (s)"),
        (9, "c = Clip <min = -0.5, max = 0.5> (x)  y = Pad <pads = [0, 1, 0, 0, 0, 2]> (c)"),
        (9, "y = Slice <starts = [1], ends = [4], axes = [1]> (x)"),
        (7, 'y = Upsample <mode = "nearest", scales = [1.0, 2.0, 3.0]> (x)'),
        (7, 'y = Upsample <mode = "linear", scales = [1.0, 2.0, 3.0]> (x)'),
        (10, 's = Constant <value = float[3] {1, 2, 1.5}> ()  y = Resize <mode = "linear"> (x, s)'),
        (10, "s = Constant <value = float[3] {1, 0.6, 1.7}> ()  y = Resize (x, s)"),
    ],
)
def test_an_old_opset_is_upgraded(opset, body):
    model = parsed(f"g (float[3, 6, 4] x) => (float[?, ?, ?] y) {{ {body} }}", opset)
    model.producer_name = "pytorch"
    assert agrees_with_onnxruntime(model, DATA).variables == {}


@pytest.mark.parametrize("dim", [10, "n"])
@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("scale", [0.7, 0.9, 1.1, 1.3, 1 / 3])
def test_resize_rounds_as_onnxruntime_does(dim, mode, scale):
    model = parsed(f"""g (float[1, 1, {dim}] x) => (float[1, 1, ?] y) {{
        s = Constant <value = float[3] {{1, 1, {scale}}}> ()
        y = Resize <nearest_mode = "floor", coordinate_transformation_mode = "{mode}">
            (x, , s) }}""")
    for size in [10] if dim == 10 else [10, 30, 100]:
        agrees_with_onnxruntime(model, np.arange(size, dtype="float32")[None, None])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("padding", ["VALID", "SAME_UPPER", "NOTSET"])
def test_pooling_with_ceil_mode_has_the_windows_of_onnxruntime(op, padding):
    model = parsed(f"""g (float[3, 6, 4] x) => (float[3, 6, ?] y) {{
        y = {op} <kernel_shape = [3], strides = [2], ceil_mode = 1, auto_pad = "{padding}">
            (x) }}""")
    agrees_with_onnxruntime(model, DATA)


def test_pytorchs_squeeze_of_a_dynamic_dim_needs_it_to_be_one():
    model = parsed("""g (float[3, k, 4] x) => (float[3, 4] y) <int64[1] one = {1}> {
        shape = Shape(x)  size = Gather(shape, one)  single = Equal(size, one)
        y = If(single) <then_branch = t () => (float[3, 4] a) { a = Squeeze(x, one) },
                        else_branch = e () => (float[3, k, 4] b) { b = Identity(x) }> }""")
    np.testing.assert_array_equal(output(model, DATA[:, :1]), DATA[:, 0])
    with pytest.raises(nf.ShapeError):
        output(model)


def test_what_an_upgrade_inserts_stays_in_its_layer():
    model = parsed(
        """g (float[3, 6, 4] x) => (float[3, 6, 4] y) {
        ["/layer/Tanh"] h = Tanh(x)  ["/layer/Softmax"] y = Softmax(h) }""",
        opset=11,
    )
    y = nf.import_onnx(model).outputs["y"]
    assert nf.inspect(y).outputs["layer"] is y


def layered():
    model = parsed("""g (float[batch, time, 4] x) => (float[batch, time, 2] y) {
        ["/body/body.0/MatMul"] h = MatMul(x, "onnx::MatMul_7")  ["/body/Tanh"] y = Tanh(h) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(DATA[0, :2].T, "onnx::MatMul_7"))
    return model


def test_an_imported_model_is_called_trained_and_copied_like_any_module():
    proto = layered()
    model, x = nf.import_onnx(proto), nf.placeholder(("rows", 6, 4))
    assert proto == layered()
    y = model(x=2 * x)["y"]
    np.testing.assert_allclose(nf.run(y, {x: DATA}), output(proto, 2 * DATA), atol=1e-6)
    assert nf.inspect(y).outputs["body"] is y
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(0.1), quiet=True)
    assert list(trainer.variables()) == list(model.variables()) == ["body.0.weight"]
    trainer.fit({x: DATA})
    trained = nf.run(model.outputs["y"], {model.inputs["x"]: DATA})
    assert trained.mean() < output(proto).mean()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.freeze().variables["onnx::MatMul_7"].frozen
        np.testing.assert_allclose(nf.run(twin(DATA)["y"]), trained, atol=1e-6)
    assert model.variables["onnx::MatMul_7"].trainable


def test_a_checkpoint_under_the_files_names_loads_into_the_module(tmp_path):
    old, new = nf.import_onnx(layered()), nf.import_onnx(layered())
    nf.default_session().assign(old.variables["onnx::MatMul_7"], np.ones((4, 2)))
    nf.save(tmp_path / "weights", old.variables)
    new(DATA)
    nf.load(tmp_path / "weights", new)
    assert nf.run(new.variables()["body.0.weight"]).min() == 1


def test_a_call_with_other_inputs_than_the_file_declares_is_refused():
    model = nf.import_onnx(dense())
    with pytest.raises(nf.GraphError, match="has the inputs x, but got pixels"):
        model(pixels=DATA)
    with pytest.raises(nf.ShapeError, match="shape that the file declares"):
        model(DATA[:, :5])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, x)", "(?s)MatMul node 'y'.*equal inner sizes.*test_import.py"),
        ("y = Add(x, z)", "nothing before it produces the value 'z'"),
        ("y = Add(x)", "Add node 'y'"),
        ("s = Cast <to = 7> (x)  y = Reshape(x, s)", "compute its shape from data"),
    ],
)
def test_a_node_that_cannot_be_built_is_named(body, message):
    with pytest.raises(nf.FormatError, match=message):
        nf.import_onnx(parsed(f"g (float[1, 2] x) => (float[1, 2] y) {{ {body} }}"))


def test_shape_arithmetic_becomes_dynamic_dims():
    model = parsed("""g (float[batch, time, 4] x) => (float[a, b] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1}> {
        shape = Shape(x)  n = Gather(shape, zero)  t = Gather(shape, one)  half = Div(t, two)
        front = Slice(x, zero, half, one)
        rows = Mul(n, half)  wanted = Concat <axis = 0> (rows, rest)
        y = Reshape(front, wanted) }""")
    imported = nf.import_onnx(model)
    batch, time, _ = imported.inputs["x"].shape
    assert imported.outputs["y"].shape[0] == batch * (time // 2)
    for data in DATA, DATA[:1, :3]:
        expected = data[:, : data.shape[1] // 2].reshape(-1, 4)
        np.testing.assert_array_equal(output(model, data), expected)


@pytest.mark.parametrize(
    "body",
    [
        "y, i = TopK <axis = 1> (x, two)",
        "r = Round(x)  v, i = TopK <largest = 0> (r, two)  y = Cast <to = 1> (i)",
        "y = ReduceMean(x, two)",
        "y = ReduceLogSumExp <keepdims = 0> (x, two)",
        "y = CumSum <exclusive = 1, reverse = 1> (x, one)",
        "y = Tile(x, sizes)",
        "a, y = Split <axis = 1, num_outputs = 2> (x)",
        "y = Pad(x, pads)",
        "y = Slice(x, two, far, two, back)",
        'f = Flatten(x)  y = Resize <mode = "cubic"> (f, , scales)',
        """y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners">
            (x, , , longer)""",
        "i = ArgMax(x)  y = OneHot(i, one, values)",
        """y = Loop(three, , x) <body = b (int64 i, bool c, float[3, 6, 4] v) =>
            (bool d, float[3, 6, 4] w) { d = Identity(c)  w = Mul(v, x) }>""",
        """t = Constant <value = bool {1}> ()
        y = Loop(three, t, x) <body = b (int64 i, bool c, float[3, 6, 4] v) =>
            (bool d, float[3, 6, 4] w) { d = Less(i, one)  w = Mul(v, x) }>""",
    ],
)
def test_ops_whose_conformance_cases_feed_a_shape_match_onnxruntime(body, runtime, tmp_path):
    model = parsed(f"""g (float[3, 6, 4] x) => (float[?] y) <int64 one = {{1}}, int64 three = {{3}},
        int64[1] two = {{2}}, int64[1] back = {{-1}}, int64[1] far = {{-99}},
        int64[3] sizes = {{1, 2, 3}}, int64[3] longer = {{3, 9, 7}}, float[2] values = {{2, 5}},
        int64[6] pads = {{0, -1, 2, 1, 0, -2}}, float[2] scales = {{2, 1.75}}> {{ {body} }}""")
    shape = model.graph.output[0].type.tensor_type.shape
    got = output(model)
    shape.dim.extend([shape.dim[0]] * (got.ndim - 1))
    onnx.save(model, tmp_path / "m.onnx")
    np.testing.assert_allclose(got, runtime(tmp_path / "m.onnx", DATA)[0], atol=1e-5)
