"""The padder alone: a padded graph, interpreted in NumPy at a bound, equals the original."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.padding.bounds import PaddedStep
from nbflow.compiler.passes import specialise
from nbflow.compiler.sizes import all_nodes
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.compiler.tasks import LibraryCall
from nbflow.ir.graph import Function
from nbflow.ir.traversal import interpret
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.runtime.feeds.conversion import bind_sizes
from nbflow.runtime.feeds.padding import Padding
from tests.backends.cuda.test_generated_code import compiles, grids_of, planned
from tests.ops import table
from tests.ops.test_table import with_derivatives

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def gathers_clamp_as_kernels_do(monkeypatch):
    def gather(x, *indices):
        return x[tuple(np.clip(ids, 0, n - 1) for ids, n in zip(indices, x.shape, strict=False))]

    monkeypatch.setattr(gather_op, "reference", gather)


def poisoned(x):
    """`x`, but NaN where it is 0, as its padding is."""
    return nf.where(nf.equal(x, 0), np.nan, x) if x.dtype.kind == "f" else x


def step_of(xs, results):
    tick = nf.placeholder((), "int64")
    graph = StepGraph((*xs, tick), tuple(results), {})
    return cut_out(graph, training=True, clock=tick, stand_ins={})._replace(updates={})


def interpreted(graph, sizes, arrays):
    values, count = specialise([*graph.feeds, *graph.fetches], sizes), len(graph.feeds)
    return interpret(Function(tuple(values[:count]), tuple(values[count:])), arrays)


def compare(xs, results, arrays):
    """Without and with the notes for skipping. Gives the first padded step and its bounds."""
    graph, arrays = step_of(xs, results), [*arrays, np.int64(7)]
    sizes = bind_sizes(graph.feeds, [array.shape for array in arrays])
    right = interpreted(graph, sizes, arrays)

    def checked(padded):
        assert padded.allows(sizes)
        bounds = padded.bounds(sizes, {name: size + 3 for name, size in sizes.items()}, sizes)
        padding = Padding(padded, sizes, bounds.sizes)
        got = interpreted(padded.graph, padded.compiled_at(bounds.sizes), padding.padded(arrays))
        for mine, wanted in zip(padding.trimmed(got), right, strict=True):
            assert mine.shape == wanted.shape
            np.testing.assert_allclose(mine, wanted, rtol=1e-9, atol=1e-9)
        return padded, bounds

    plain = checked(PaddedStep(graph, (), {}, "cpu"))
    checked(PaddedStep(graph, (), {}, "gpu", sizes))
    return plain


def compare_row(row, shapes):
    xs = [nf.placeholder(s, x.dtype or "float64") for s, x in zip(shapes, row.inputs, strict=True)]
    try:
        results = with_derivatives(xs, row.fn(*map(poisoned, xs)), order=1)
    except (nf.NbflowError, TypeError):
        assert shapes != [each.shape for each in row.inputs]
        return  # it needs some of its sizes as numbers
    compare(xs, results, row.arrays(5))


@pytest.mark.slow
@pytest.mark.parametrize("row", table.ROWS, ids=lambda row: row.name)
def test_every_op_with_its_gradient_ignores_the_padding(row):
    given = [each.shape for each in row.inputs]
    compare_row(row, given)
    compare_row(row, [[dim if dim in (1, "n") else f"d{dim}" for dim in shape] for shape in given])


X = np.random.default_rng(0).normal(size=(3, 5, 4))


def recurrent(x, reverse=False):
    def cell(h, row):
        h = nf.tanh(h + row / nf.norm(row))
        return h, nf.mean(h, 0)

    last, means = nf.scan(cell, x[:, 0] * 0, nf.swapaxes(x, 0, 1), reverse=reverse)
    return nf.sum(last) + means


def convolved(x, **options):
    return nf.conv1d(nf.swapaxes(x, 1, 2), X[:2, :4, :3], **options)


CASES = {
    "merge": lambda x: x.reshape((-1, 4)),
    "merge all": lambda x: nf.cumsum(x),
    "merge and split": lambda x: nf.sin(x.reshape((-1, 2))).reshape((x.shape[1], x.shape[0], 4)),
    "flatten": nf.flatten,
    "look up": lambda x: nf.sum(x, (0, 1))[nf.argmax(x, 2)],
    "look up rows": lambda x: x[0][nf.argmax(x, 1)],
    "last": lambda x: x[-1, -2:],
    "strided": lambda x: x[::-2, 1::2],
    "join": lambda x: nf.concatenate([x, x[:, :2], x[:, :0], 2 * x], 1),
    "border": lambda x: nf.pad(x, ((1, 2), (x.shape[0], 1), (0, 0)), constant_values=3),
    "reflect": lambda x: nf.pad(x, 2, "reflect"),
    "tile": lambda x: nf.tile(x, (2, 2, 1)),
    "write": lambda x: nf.scatter(x, (slice(None), nf.arange(x.shape[1]) // 2), 2 * x),
    "extremes": lambda x: nf.max(x, 1) * nf.min(x, (0, 1)) * nf.argmax(x, 1) * nf.prod(x, 1),
    "attention": lambda x: nf.attention(x, x, x) + nf.attention(x, x, x, causal=True),
    "masked attention": lambda x: nf.attention(
        x[:, 1:], x, x, nf.swapaxes(x, 1, 2)[:, :1] > -1, True
    ),
    "dropout": lambda x: (
        nf.dropout(x, keep_prob=0.5) + nf.random_normal(x.shape[::-1], dtype=x.dtype).T
    ),
    "scan": recurrent,
    "scan backwards": lambda x: recurrent(x, reverse=True),
    "cond": lambda x: nf.cond(nf.sum(x) > 0, lambda: nf.mean(x, 1), lambda: nf.max(x, 1)),
    "convolution": lambda x: convolved(x, padding=1),
    "strided convolution": lambda x: convolved(x, padding="same", stride=2),
    "pooling": lambda x: nf.max_pool1d(nf.swapaxes(x, 1, 2), 3, 2, 1),
    "table": lambda x: x + nf.constant(np.arange(24.0).reshape(6, 4), x.dtype)[: x.shape[1]],
}


@pytest.mark.parametrize("name", CASES)
def test_ops_along_dynamic_axes_ignore_the_padding(name):
    nf.set_default_float("float64")
    x = nf.placeholder(("batch", "time", 4))
    _, bounds = compare([x], with_derivatives([x], CASES[name](poisoned(x)), order=1), [X])
    assert not bounds.obstacle and bounds.sizes["batch"] > 3 and bounds.sizes["time"] > 5


def test_a_composite_stays_whole_where_it_can():
    x = nf.placeholder(("batch", "time", 4), "float64")
    results = [nf.softmax(x, 2), nf.log_softmax(x, 1), convolved(x), nf.attention(x, x, x)]
    padded, _ = compare([x], results, [X])
    names = {node.op.name for node in all_nodes(padded.graph.results)}
    assert {"softmax", "conv", "attention"} <= names and "log_softmax" not in names


def test_a_dim_that_shrinks_with_the_bound_is_not_padded():
    x = nf.placeholder(("n",), "float64")
    rest = nf.constant(np.arange(9.0), "float64")[x.shape[0] :]
    _, bounds = compare([x], [nf.sum(rest) + nf.sum(x)], [np.ones(5)])
    assert bounds.sizes == {"n": 5} and bounds.obstacle[0] == "n"


@pytest.mark.slow
def test_padded_steps_compile_for_a_card():
    x, grids = nf.placeholder(("batch", "time", 4), "float64"), []
    nf.set_default_float("float64")
    for name in "merge", "write", "masked attention", "scan", "convolution", "table":
        graph = step_of([x], with_derivatives([x], CASES[name](x), order=1))
        padded = PaddedStep(graph, (), {}, "gpu", {"batch", "time"})
        sizes = padded.compiled_at({"batch": 32, "time": 6})
        grids += grids_of(*planned(padded.graph.feeds, padded.graph.fetches, sizes=sizes))
    assert compiles(grids, 90)


@pytest.mark.parametrize("bound", [8, 10_000])
def test_a_loop_that_stops_at_its_true_length_compiles_for_a_card(bound):
    x = nf.placeholder(("time", 3))
    ys = nf.scan(lambda h, row: (h + row, h), nf.zeros(3), x, reverse=True)
    padded = PaddedStep(step_of([x], ys), (), {}, "gpu")
    sizes = padded.compiled_at({"time": bound})
    grids = grids_of(*planned(padded.graph.feeds, padded.graph.fetches, sizes=sizes))
    assert any("Iteration<" in grid.source for grid in grids) == (bound == 8)
    assert compiles(grids, 90)


@pytest.mark.parametrize("skipped", [(), ("time",)])
def test_a_card_is_told_of_the_padding_and_then_keeps_larger_products_from_cublas(skipped):
    x, w = nf.placeholder((32, "time", 384)), nf.placeholder((384, 384))
    padded = PaddedStep(
        step_of([x, w], nf.grad(nf.sum(nf.sin(x @ w)), [w])), (), {}, "gpu", skipped
    )
    sizes = padded.compiled_at({"time": 512})
    tasks, addresses = planned(padded.graph.feeds, padded.graph.fetches, sizes=sizes)
    assert sum(isinstance(task, LibraryCall) for task in tasks) == (0 if skipped else 2)
    grids = grids_of(tasks, addresses)
    source = "".join(routine.source for grid in grids for routine in grid.routines)
    assert source.count("__syncthreads_or") == source.count("maximum(minimum<") == len(skipped)
    assert compiles(grids, 90)


def test_a_cards_attention_has_the_same_code_with_padding_as_at_a_ragged_length():
    x = nf.placeholder((128, "time", 32))
    graph = step_of([x], nf.grad(nf.sum(nf.sin(nf.attention(x, x, x))), [x]))
    padded = PaddedStep(graph, (), {}, "gpu", {"time"})

    def attentions(step, sizes):
        grids = grids_of(*planned(step.feeds, step.fetches, sizes=sizes))
        return {grid.name for grid in grids if grid.routines[0].template.header == "attention"}

    ragged = attentions(graph, {"time": 301})
    assert len(ragged) == 3 and ragged.isdisjoint(attentions(graph, {"time": 320}))
    assert ragged == attentions(padded.graph, padded.compiled_at({"time": 512}))


def test_a_cards_products_and_attentions_have_the_same_code_at_the_next_bound():
    x, w = nf.placeholder((128, "time", 32)), nf.placeholder((32, 32))
    h = x @ w
    graph = step_of([x, w], nf.grad(nf.sum(nf.sin(nf.attention(h, h, h))), [x]))
    padded, found = PaddedStep(graph, (), {}, "gpu", {"time"}), []
    for time in 512, 1024:
        sizes = padded.compiled_at({"time": time})
        grids = grids_of(*planned(padded.graph.feeds, padded.graph.fetches, sizes=sizes))
        found.append([grid for grid in grids if grid.routines[0].template.header])
    assert {grid.routines[0].template.header for grid in found[0]} == {"product", "attention"}
    for near, far in zip(*found, strict=True):
        assert near.source == far.source and far.blocks == 2 * near.blocks
