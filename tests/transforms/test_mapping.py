"""`vmap`, `jvp` and batched Jacobians: arguments, control flow, users' ops and random draws."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn
from nbflow.ir.traversal import ordered
from nbflow.transforms import jacobians

X = np.array([[0.5, -1.0, 2.0], [3.0, 0.25, -0.5]], "float32")


def test_axes_follow_the_structure_of_arguments_and_results():
    def fn(p, scale, *, shift):
        return {"row": p["a"] * p["b"] * scale + shift, "shared": nf.sum(p["b"])}

    mapped = nf.vmap(fn, ({"b": None, "a": -1}, None), {"row": 1, "shared": None})
    got = nf.run(mapped({"a": X, "b": np.ones(2)}, 2, shift=np.arange(3.0)))
    assert (got["row"].tolist(), got["shared"]) == ((2 * X + np.arange(3)).tolist(), 2)


def test_a_list_of_numbers_is_an_array():
    x = nf.constant([1.0, 2.0])
    assert nf.run(nf.vmap(nf.sum)([[1, 2], [3, 4]])).tolist() == [3, 7]
    assert nf.run(nf.jvp(x * x, {"x": x}, {"x": [1, 3]})).tolist() == [2, 12]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.vmap(nf.add)(X, X.T), "one size for all the axes"),
        (lambda: nf.vmap(nf.add, (0,))(X, X), r"in_axes .* \(tensor, tensor\)"),
        (lambda: nf.vmap(nf.add)(X, 2.0), "given a float"),
        (lambda: nf.vmap(nf.sin, None)(X), "an argument to map over"),
        (lambda: nf.vmap(nf.sin, 2)(X), "needs an axis 2"),
        (lambda: nf.vmap(nf.sin, out_axes=None)(X), "depends on the row"),
        (lambda: nf.vmap(nf.constant(X)), "needs a function"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(nf.NbflowError, match=message):
        call()


def test_mapped_axes_of_two_names_have_to_agree_when_fed():
    a, b = nf.placeholder(("n",)), nf.placeholder(("m",))
    with pytest.raises(nf.ShapeError):
        nf.run(nf.vmap(lambda a, b: b)(a, b), {a: [1, 2], b: [1, 2, 3]})


def test_a_row_is_safe_from_the_branch_that_it_does_not_take(session):
    table, at = nf.variable([4.0, 9.0, -1.0]), nf.placeholder(("n",), "int64")
    y = nf.vmap(lambda i: nf.cond(i < 2, lambda: nf.sqrt(table[i]), lambda: -table[0]))(at)
    got = session.run([y, nf.grad(nf.sum(y), table)], {at: [7, 1, 2]})
    np.testing.assert_allclose(got, [[-4, 3, -4], [-2, 1 / 6, 0]], rtol=1e-6)
    assert session.run(y, {at: [7, 8]}).tolist() == [-4, -4]


def root(a, limit=None):
    return nf.while_loop(lambda r: abs(r * r - a) > 1e-12, lambda r: (r + a / r) / 2, a, limit)


@pytest.mark.parametrize("limit", [None, 12])
def test_rows_leave_a_loop_at_different_times_with_their_tangents(session, limit):
    a = nf.constant([4.0, 0.25, 100.0], "float64")
    first = nf.vmap(lambda a: nf.jvp(root(a, limit), a, 1.0))(a)
    y = nf.vmap(root, (0, None))(a, limit)
    got = session.run([y, first, nf.diagonal(nf.jacobian(y, a)), nf.jvp(first, a, np.ones(3))])
    roots = np.array([2, 0.5, 10])
    np.testing.assert_allclose(got, [roots, 0.5 / roots, 0.5 / roots, -0.25 / roots**3], rtol=1e-7)


def test_forward_mode_does_not_give_a_loop_without_a_bound_a_gradient():
    a = nf.constant(2.0, "float64")
    with pytest.raises(nf.GraphError, match="without max_steps"):
        nf.grad(nf.jvp(root(a), a, 1.0), a)


def test_a_custom_gradient_is_kept_for_each_row(session):
    @nf.custom_gradient
    def clipped(x, w):
        return x * w, lambda g: (g * w, nf.clip(g * x, -1, 1))

    x, w = nf.constant(X), nf.variable([1.0, 2.0, 3.0])
    y = nf.vmap(clipped, (0, None))(x, w)
    got = session.run([nf.grad(nf.sum(y), w), nf.jvp(y, x, np.ones((2, 3)))[0]])
    np.testing.assert_allclose(got, [X.clip(-1, 1).sum(0), [1, 2, 3]])


def test_a_loop_with_a_branch_inside_a_custom_gradient_is_mapped(session):
    @nf.custom_gradient
    def implicit(a):
        y = root(a)
        return y, lambda g: g / (2 * y)

    a = nf.constant([[4.0, 0.25], [100.0, 1.0]], "float64")
    y = nf.vmap(nf.vmap(implicit))(a)
    got = session.run([y, nf.grad(nf.sum(y), a)])
    np.testing.assert_allclose(got, [[[2, 0.5], [10, 1]], [[0.25, 1], [0.05, 0.5]]])


def test_a_numpy_op_sees_one_row_at_a_time_and_has_tangents(session):
    def vjp(g, y, x, w):
        return np.cumsum(g[::-1])[::-1] * w, np.cumsum(g[::-1])[::-1] * x

    running = nf.numpy_op("running", lambda x, w: np.cumsum(x * w), vjp=vjp)
    x, w, t = nf.constant(X), nf.variable([1.0, 2.0, 3.0]), nf.constant(X[::-1])

    def results(fn):
        y = nf.vmap(fn, (0, None))(x, w)
        moved = nf.jvp(y, [x, w], [t, t[0]])
        inside = nf.vmap(lambda x, t: nf.jvp(fn(x, w), x, t))(x, t)
        return [y, moved, inside, nf.grad(nf.sum(y * y), w), nf.grad(nf.sum(moved**2), t)]

    both = session.run([results(running), results(lambda x, w: nf.cumsum(x * w))])
    for got, expected in zip(*both, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_draws_differ_by_row_by_iteration_and_by_step(session):
    outside = nf.random_uniform(())

    def chain(_):
        return outside, nf.scan(lambda c, _: (c, nf.random_uniform(2)), None, length=3)[1]

    step = session.compile(nf.vmap(chain)(nf.arange(4)))
    shared, own = zip(step(), step(), strict=True)
    assert (np.unique(shared).size, np.unique(own).size) == (2, 48)


def test_each_example_of_a_substituted_graph_gets_its_own_mask():
    x = nf.placeholder(("batch", 64))
    y = nf.dropout(x, keep_prob=0.5)
    masks = nf.run(
        nf.vmap(lambda row: nf.substitute(y, {x: row[None]}))(np.ones((3, 64))), training=True
    )
    assert len({mask.tobytes() for mask in masks}) == 3


def test_running_statistics_are_shared_or_belong_to_each_member():
    norm, x = nn.BatchNorm(1, momentum=1.0), nf.placeholder((3, 1))
    y, means = norm(x), nf.variable(np.zeros((2, 1)), trainable=False)
    own = nf.vmap(lambda rows, mean: nf.substitute(y, {x: rows, norm.running_mean: mean}))
    nf.run([nf.vmap(norm)(X[..., None]), own(X[..., None], means)], training=True)
    assert nf.run(norm.running_mean) == pytest.approx(X.mean())
    assert nf.run(means)[:, 0] == pytest.approx(X.mean(1))


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 7), (7, 2)])
@pytest.mark.parametrize("budget", [1, 300, 2**25])
def test_a_jacobian_is_the_same_in_both_modes_and_in_any_rounds(
    inputs, outputs, budget, monkeypatch
):
    monkeypatch.setattr(jacobians, "_MOST_ELEMENTS", budget)
    w = np.arange(14.0).reshape(inputs, outputs) / 20
    x, rows = nf.placeholder(("n", inputs)), np.ones((3, inputs))
    blocks = np.cos(rows @ w)[0, :, None] * w.T
    for source in (x, nf.constant(rows)):
        got = nf.run(nf.jacobian(nf.sin(source @ w), source), {x: rows})
        np.testing.assert_allclose(got, np.einsum("ab,oi->aobi", np.eye(3), blocks), atol=1e-6)


def test_a_jacobian_takes_as_many_passes_as_its_smaller_side():
    x = nf.placeholder((4,))
    for y in nf.tanh(x @ nf.ones((4, 999))), nf.tanh(x @ nf.ones((4, 3))):
        graph = ordered([nf.jacobian(y, x)])
        assert max(node.outputs[0].size for node in graph) == 4 * y.size


def test_an_infinite_slope_spoils_no_other_column_in_forward_mode():
    x = nf.constant([0.0, 4.0])
    got = nf.run(nf.jacobian(nf.tile(nf.sqrt(x), 2)[:3] * 2, x))
    assert got[:, 1].tolist() == [0, 0.5, 0]
    assert got[[0, 2], 0].tolist() == [np.inf, np.inf]
