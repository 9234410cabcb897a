"""The CUDA source of every op compiles, and its stages keep the plan's order. No GPU needed."""

import numpy as np
import pytest

import nbflow as nf
from benchmarks import workloads
from nbflow.backends.cuda.codegen.tiling import as_matrices, choose_tile
from nbflow.backends.cuda.hazards import direct
from nbflow.backends.cuda.schedule import all_grids, schedule
from nbflow.backends.cuda.target import CudaTarget, Loop
from nbflow.compiler.plan import make_plan
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.compiler.tasks import HostCall, LibraryCall, While, walk
from nbflow.viz.graph.outline.kernels import PlanOutline
from nbflow.viz.graph.outline.outline import Block
from tests.backends.large_models import MODELS, built
from tests.ops import table
from tests.ops.test_table import with_derivatives

MULTIPROCESSORS = 132


def plan_of(feeds, fetches, updates=None, sizes=None, precision="float32", capability=(9, 0)):
    whole = StepGraph(tuple(feeds), tuple(fetches), updates or {})
    step = cut_out(whole, training=True, clock=nf.variable(0, "int64"), stand_ins={})
    targets = {"gpu:0": CudaTarget(MULTIPROCESSORS, precision, capability=capability)}
    return make_plan(step, sizes or {}, lambda node: "gpu:0", targets)


def planned(*step, **options):
    """The tasks of a step on a GPU, and made-up addresses for its buffers."""
    plan = plan_of(*step, **options)
    addresses = dict(plan.arenas["gpu:0"].offsets)
    for number, home in enumerate([*plan.variables.values(), *plan.statuses], 1):
        addresses[home] = number << 40
    return [*plan.tasks, *plan.commits], addresses


def training_step(name):
    loss, arrays = workloads.graph(name)
    batch = len(next(iter(arrays.values())))
    return planned(arrays, [], nf.optim.Adam(1e-3).updates(loss), {"batch": batch})


def grids_of(tasks, addresses):
    return list(all_grids(schedule(list(recorded(tasks)), addresses, MULTIPROCESSORS)))


def recorded(tasks):
    """The tasks that become CUDA graphs. The runtime drives the rest from Python."""
    for task in tasks:
        if any(type(each) in (While, HostCall) for each in walk([task])):
            yield from recorded(task.children)
        else:
            yield task


def compiles(grids, architecture):
    pytest.importorskip("cuda.bindings")
    from nbflow.backends.cuda.codegen import nvrtc

    modules = nvrtc.build(grids, architecture)
    assert all(module.cubin.startswith(b"\x7fELF") for module in modules)
    return {name for module in modules for name in module.names} == {grid.name for grid in grids}


@pytest.mark.parametrize(
    ("floats", "architecture"),
    [("float32", 90), pytest.param("float64", 75, marks=pytest.mark.slow)],
)
def test_every_op_compiles_with_its_gradient(floats, architecture):
    grids = []
    for row in table.ROWS:
        xs, y = row.build(floats)
        grids += grids_of(*planned(xs, with_derivatives(xs, y, 1), sizes={"n": 19}))
    assert compiles(grids, architecture)


@pytest.mark.parametrize(
    "name", ["mlp", "cnn", "lstm", pytest.param("gpt", marks=pytest.mark.slow)]
)
def test_a_training_step_compiles(name):
    assert compiles(grids_of(*training_step(name)), 90)


def test_a_long_loop_stays_a_loop_and_compiles():
    x = nf.placeholder((10_000, 3))
    tasks, addresses = planned([x], nf.scan(lambda c, row: (c + row, c), nf.zeros(3), x))
    assert any(isinstance(task, Loop) for task in tasks)
    assert compiles(grids_of(tasks, addresses), 90)


def test_only_large_products_go_to_cublas():
    for name, expected in (("mlp", False), ("wide", True)):
        assert (
            any(isinstance(task, LibraryCall) for task in walk(training_step(name)[0])) == expected
        )


@pytest.mark.parametrize(
    ("m", "k", "n", "calls"),
    [(20_000, 128, 512, 0), (128, 20_000, 512, 0), (128, 4096, 4096, 1), (200_000, 128, 512, 1)],
)
def test_a_narrow_layer_goes_to_cublas_only_with_very_many_rows(m, k, n, calls):
    a, b = nf.placeholder((m, k)), nf.placeholder((k, n))
    assert sum(isinstance(task, LibraryCall) for task in plan_of([a, b], [a @ b]).tasks) == calls


def test_a_picture_has_fused_attention_as_a_kernel_and_only_the_product_in_cublas():
    x, w = nf.placeholder((64, 512, 64)), nf.variable(np.ones((64, 1024), "float32"))
    plan = plan_of([x], [nf.attention(x, x, x), nf.tanh(x @ w)], precision="tf32")
    items = PlanOutline(plan, Block(), []).items.values()
    assert [(item.what, item.details) for item in items] == [
        ("kernel 1", ("attention",)),
        ("kernel 2", ("attention",)),  # it puts the result in row-major order
        ("cuBLAS", ("matmul",)),
        ("kernel 3", ("matmul", "tanh")),
    ]


def test_tasks_that_touch_the_same_bytes_stay_in_order():
    tasks, addresses = training_step("cnn")
    stages, earlier = schedule(tasks, addresses, MULTIPROCESSORS), []
    for stage in stages:
        earlier.append({*stage.after}.union(*(earlier[n] for n in stage.after)))
    stage_of = {task: n for n, stage in enumerate(stages) for task in stage.tasks}

    def overlap(some, others):
        ends = [[(addresses[b], addresses[b] + b.nbytes) for b in side] for side in (some, others)]
        return any(a < d and c < b for a, b in ends[0] for c, d in ends[1])

    for number, late in enumerate(tasks):
        for early in tasks[:number]:
            if overlap(early.writes, late.reads + late.writes) or overlap(early.reads, late.writes):
                assert stage_of[early] in earlier[stage_of[late]]
    assert len(stages) < len(tasks)


def test_a_dependency_that_follows_from_others_is_dropped():
    assert direct([set(), {0}, {0, 1}, {0}, {0, 2, 3}]) == [[], [0], [1], [0], [3, 2]]


@pytest.mark.parametrize(
    "model",
    [m if m.__name__ == "messages" else pytest.param(m, marks=pytest.mark.slow) for m in MODELS],
)
def test_a_large_step_compiles_in_bfloat16(model):
    loss, feeds = built(model)
    tasks, addresses = planned(feeds, [], nf.optim.Adam().updates(loss), precision="bfloat16")
    assert compiles(grids_of(tasks, addresses), 80)


def test_activations_are_computed_again_only_beyond_the_spare_memory(monkeypatch):
    x = nf.placeholder((4096, 1024))
    net = nf.nn.Sequential(*(f for _ in range(6) for f in (nf.nn.Dense(1024, 1024), nf.gelu)))
    gradients = nf.optim.SGD().gradients(nf.sum(net(x)))

    def peak(spared_activations):
        monkeypatch.setattr(CudaTarget, "spare_bytes", spared_activations * 4096 * 1024 * 4)
        addresses = planned([x], gradients.values())[1]
        return max(at + b.nbytes for b, at in addresses.items() if b.role == "temporary")

    assert peak(0) < peak(1) < peak(2) == peak(60)  # two are kept for long enough to count


def test_more_cores_compile_the_same_launches_in_more_modules():
    pytest.importorskip("cuda.bindings")
    from nbflow.backends.cuda.codegen import nvrtc

    grids = grids_of(*training_step("tiny"))
    few, many = (nvrtc.build(grids, 90, cores=cores) for cores in (1, 16))
    assert len(few) < len(many)
    assert sorted(name for module in many for name in module.names) == sorted(
        {grid.name for grid in grids}
    )


def test_a_long_sum_down_a_few_columns_is_spread_over_the_card():
    x = nf.placeholder((1024, 128))
    parts, total = grids_of(*planned([x], [nf.sum(x, 0)]))
    assert parts.blocks >= MULTIPROCESSORS // 2 > total.blocks


def test_a_tile_is_no_deeper_than_a_product_of_32():
    a, b = nf.placeholder((1024, 32)), nf.placeholder((32, 32))
    (product,) = plan_of([a, b], [a @ b]).tasks
    assert choose_tile(as_matrices(product.kernel), MULTIPROCESSORS).depth <= 32


def test_like_products_share_an_entry_point_and_choose_their_routine_by_an_argument():
    x, w = nf.placeholder((8192, 128)), nf.variable(np.ones((128, 128), "float32"))
    first, second = grids = grids_of(*planned([x], [nf.exp(nf.relu(x @ w) @ w) + x]))
    assert first.name == second.name and len(first.arguments) == len(second.arguments)
    chosen = [grid.routines[grid.arguments[0]].source for grid in grids]
    assert ["expf" in source for source in chosen] == [False, True]
    assert compiles(grids, 90)
