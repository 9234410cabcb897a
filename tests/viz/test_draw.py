"""`nf.draw`: what a picture says, and how it is saved."""

import base64
import re

import numpy as np
import pytest

import nbflow as nf
from nbflow.viz import palette
from tests.ops.table import ROWS
from tests.viz.graphs import lines, micro, mlp, texts, titles, tooltips

pytest.importorskip("pygraphviz", exc_type=ImportError)


def test_boxes_have_python_names_ops_shapes_and_lines():
    x = nf.placeholder(("batch", 3))
    weights = nf.variable(np.ones((3, 2)))
    hidden = nf.relu(x @ weights)
    svg = nf.draw(nf.sum(hidden)).svg
    assert {"x", "weights", "hidden", "relu", "matmul", "(batch, 2)", "(3, 2)"} <= set(texts(svg))
    assert any("hidden = nf.relu(x @ weights)" in tip for tip in tooltips(svg))


def test_each_role_has_its_own_outline():
    x, w = nf.placeholder(()), nf.variable(1.0)
    y = nf.tanh(x * w)
    dot = nf.draw(y, updates={w: w - y}).dot
    looks = {
        title: re.findall(r"(?:shape|peripheries)=\w+", rest)
        for title, rest in re.findall(r"<b>(.*?)</b>(.*)", dot)
    }
    assert len({tuple(looks[title]) for title in ("x", "w", "multiply", "y", "w ←")}) == 5
    assert " write " in dot


def test_a_call_is_one_box():
    x, ids = nf.placeholder((2, 4, 8)), nf.placeholder((3,), "int64")
    h = nf.layer_norm(nf.layer_norm(x, nf.ones(8), nf.zeros(8)), nf.ones(8), nf.zeros(8))
    picture = nf.draw(nf.take(nf.dropout(nf.attention(h, h, h), keep_prob=0.5), ids, axis=0) > 0)
    ops = [item.what for item in picture.outline.items() if item.role == "op"]
    assert ops == ["layer_norm", "layer_norm", "attention", "dropout", "take", "greater(·, 0)"]


def test_what_a_call_makes_for_itself_gets_no_box():
    x = nf.placeholder((3,))
    picture = nf.draw(nf.grad(nf.sum((x + nf.random_normal((3,))) ** 3), x), depth=9)
    assert [item.name for item in picture.outline.items() if item.is_source] == ["x"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_op_and_its_gradient_is_connected_to_what_it_needs(row):
    xs, y = row.build("float32")
    floats = [x for x in xs if x.dtype.kind == "f"]
    slopes = nf.grad(nf.sum(y), floats) if floats and y.dtype.kind == "f" else []
    picture = nf.draw(y, slopes, depth=9)
    joined = {box for arrow in picture.diagram.arrows for box in arrow[:2]}
    loose = [box for box in picture.diagram.boxes if box not in joined and box.role == "op"]
    assert [box.title for box in loose if not box.fetched] == []
    assert "digraph" in picture.dot


def test_values_and_gradients(session):
    loss = micro()
    picture = nf.draw(loss, grads=True, session=session)
    assert [lines(picture, name) for name in "abc"] == [
        ["2", "grad -24"],
        ["-3", "grad 16"],
        ["10", "grad 8"],
    ]
    assert lines(picture, "loss")[-2:] == ["16", "grad 1"]


def test_big_values_are_summarised_with_their_nans():
    x = nf.placeholder((8,))
    y = nf.log(x)
    picture = nf.draw(y, feeds={x: [-1, 0, 1, 1, 1, 1, 1, 1]})
    assert lines(picture, "y")[-1] == "0 ± 0, 1 NaN, 1 inf"


def test_a_fed_tensor_hides_what_is_behind_it():
    x = nf.placeholder(())
    h = nf.exp(x)
    y = h * h
    picture = nf.draw(y, feeds={h: 3}, grads=True)
    assert sorted(titles(picture)) == ["h", "y"]
    assert lines(picture, "h") == ["3", "grad 6"]


def test_what_is_not_fed_is_named_and_the_rest_is_shown():
    x, other = nf.placeholder(()), nf.placeholder(())
    twice = 2 * x
    picture = nf.draw(twice + other, feeds={x: 4})
    assert "8" in lines(picture, "twice")
    assert "missing: other" in repr(picture)


def test_drawing_changes_no_variable_and_no_later_draw():
    w, noise = nf.variable(1.0), nf.random_normal(())
    with nf.Session("cpu") as looked_at, nf.Session("cpu") as untouched:
        for options in ({"grads": True}, {"overlay": "time"}, {"plan": True}):
            nf.draw(w * noise, feeds={}, updates={w: w + 1}, session=looked_at, **options)
        assert looked_at.run([w, noise]) == untouched.run([w, noise])


def test_weights_that_another_session_trained_are_refused():
    w = nf.variable(1.0)
    with nf.Session("reference") as other:
        other.assign(w, 5)
        with pytest.raises(nf.GraphError, match="another session"):
            nf.draw(w * 2, feeds={})
        assert "5" in lines(nf.draw(w * 2, feeds={}, session=other), "w")


@pytest.mark.parametrize(
    "name", ["a::b", "x[0:]", "<b>", "น้ำหนัก", 'say "hi"', r"a\nb\N\\", "&lt;&amp;", "]]>", "<<i>>"]
)
def test_names_are_shown_literally(name):
    with nf.scope(name):
        y = nf.exp(nf.placeholder((), name=name))
    svg = nf.draw(y).svg
    assert texts(svg).count(name) == 2
    assert any(tip.startswith(f"{name}: placeholder") for tip in tooltips(svg))


def test_control_characters_and_long_names_are_cut():
    shown = texts(nf.draw(nf.placeholder((), name="a\x00\x1b\nb" + "c" * 100_000)).svg)
    assert [len(text) for text in shown if text.startswith("a   bc")] == [60]


def test_it_saves_every_format_in_both_themes(tmp_path):
    picture = nf.draw(micro())
    starts = {"svg": b"<svg", "PNG": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph"}
    for suffix, start in starts.items():
        picture.save(tmp_path / f"graph.{suffix}")
        assert (tmp_path / f"graph.{suffix}").read_bytes().startswith(start)
    picture.save(tmp_path / "dark.svg", dark=True)
    colours = set(re.findall(r'="(#\w{6})"', (tmp_path / "dark.svg").read_text("utf-8")))
    assert colours and colours <= set(palette.DARK.values())
    with pytest.raises(nf.GraphError, match=r"\.svg, \.png"):
        picture.save(tmp_path / "graph.jpg")


def test_the_html_holds_an_image_and_refers_to_nothing_outside():
    page = nf.draw(mlp()[0])._repr_html_()
    (image,) = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    assert "matmul" in texts(base64.b64decode(image))
    assert "<script" not in page
    assert set(re.findall(r"https?://([^/]+)", page)) == {"www.w3.org"}


def test_text_is_legible_on_every_fill_in_both_themes():
    def luminance(colour):
        parts = np.array(list(bytes.fromhex(colour[1:]))) / 255
        linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    fills = [x for name, x in vars(palette).items() if name.endswith("_FILL")]
    pairs = [(ink, fill) for ink in (palette.MUTED, palette.BLUE, palette.RED) for fill in fills]
    pairs += [(palette.INK, fill) for fill in (*fills, *palette.HEAT, palette.HIGHLIGHT)]
    pairs += [(palette.DARK[ink], palette.DARK[fill]) for ink, fill in pairs]
    ratios = [max(map(luminance, pair)) / min(map(luminance, pair)) for pair in pairs]
    assert min(ratios) > 4


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {}, "needs a tensor"),
        ([np.ones(3)], {}, "not a ndarray"),
        ([nf.nn.Flatten()], {}, "Call it on a placeholder"),
        ([nf.ones(3)], {"grads": True}, "nf.sum or nf.mean"),
        ([nf.ones(3)], {"depth": -1}, "depth is a whole number"),
        ([nf.ones(3)], {"overlay": "speed"}, '"time", "memory"'),
        ([nf.ones(3)], {"feeds": {"x": 1}}, "tensors themselves"),
        ([nf.ones(3)], {"updates": [1]}, "updates maps variables"),
        ([nf.ones(())], {"plan": True, "grads": True}, "A plan has no values"),
        ([nf.placeholder((2,), name="x")], {"overlay": "memory"}, "x"),
    ],
)
def test_bad_arguments_are_explained(arguments, options, message):
    with pytest.raises(nf.NbflowError, match=message):
        nf.draw(*arguments, **options)


@pytest.mark.parametrize(
    ("body", "optimizer", "marked"),
    [
        (lambda x, w: nf.log(x - 5) * w, lambda: nf.optim.SGD(0.1), "log: first NaN or infinity"),
        (lambda x, w: nf.sqrt(x * w - 1), lambda: nf.optim.SGD(0.1), "sqrt: first .* its gradient"),
        (lambda x, w: 0 * x * w, lambda: nf.optim.Adam(0.1, eps=0), "w: first .* its update"),
    ],
)
def test_a_non_finite_error_is_drawn_with_its_first_bad_node(body, optimizer, marked):
    x, w = nf.placeholder(("batch",)), nf.variable(1.0, name="w")
    with nf.scope("outer"), nf.scope("inner"):
        loss = nf.sum(body(x, w))
    with pytest.raises(nf.NonFiniteError) as caught:
        nf.Trainer(loss, optimizer()).fit({x: np.ones(4)}, epochs=1)
    picture = nf.draw(caught.value, depth=0)
    assert re.search(marked, repr(picture))
    assert [box.bad for box in picture.diagram.boxes].count(True) == 1


def test_examples_give_values_and_yield_to_feeds():
    x, y = (
        nf.placeholder(example=[1.0, 2.0], name="x"),
        nf.placeholder(example=[3.0, 4.0], name="y"),
    )
    scale = nf.placeholder((), example=2.0, name="scale")
    total = nf.sum(x * scale) + nf.sum(x * y)
    assert "total = 17" in repr(nf.draw(total))
    assert "x = [1, 2], grad [5, 6]" in repr(nf.draw(total, grads=True))
    assert "grad(scale)" in repr(nf.backprop(total))
    fed = repr(nf.draw(total, feeds={x: [1, 1, 1]}))
    assert "sum = 6" in fed and "missing: y." in fed


def test_opening_a_block_shows_the_numbers_of_the_moment_of_drawing():
    w, calls = nf.variable(3.0, name="w"), []
    watched = nf.numpy_op("watched", lambda value: calls.append(1) or value)
    with nf.scope("block"):
        y = watched(w * 7) + 1
    picture, before = nf.draw(y, feeds={}, depth=0), len(calls)
    nf.default_session().assign(w, 5)
    assert "multiply(·, 7) = 21" in repr(picture.open("block"))
    assert len(calls) == before


def test_an_op_with_a_users_gradient_is_one_box():
    times = nf.custom_gradient(lambda a, b: (a * b, lambda g: (g * b, g * a)))
    loss = nf.square(times(nf.variable(2.0, name="a"), nf.variable(-3.0)))
    picture = nf.draw(loss, grads=True)
    assert len(picture.diagram.boxes) == 4 and "a = 2, grad 36" in repr(picture)
    assert repr(nf.backprop(loss)).count("= 36") == 2
