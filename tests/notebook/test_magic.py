"""`%%nbflow`: its flags, and what running a cell again does."""

import gc
import warnings

import numpy as np
import pytest

import nbflow as nf
from nbflow.ir.graph import Node
from nbflow.ir.traversal import ordered

UsageError = pytest.importorskip("IPython.core.error").UsageError

MODEL = """\
x = nf.placeholder(("batch", 4))
y = nf.placeholder(("batch",), "int64")
net = nf.nn.Sequential(nf.nn.Dense(4, 8), nf.relu, nf.nn.Dense(8, 3))
logits = net(x)
loss = nf.softmax_cross_entropy(logits, y)
"""
SCALARS = "a = nf.variable(2.0)\nb = nf.placeholder(())\nloss = (a * b + 10) ** 2"
FEEDS = "{x: np.eye(4), y: [0, 1, 2, 0]}"


def test_the_output_is_the_graph_with_python_names(shell):
    (output,) = shell.run("%%nbflow model\n" + MODEL).outputs
    assert output.data["text/plain"] == "Graph of loss: 2 feeds, 4 variables, 6 ops, 67 parameters"
    for text in ("logits", "(batch, 8)", "net: Sequential", "Cell In[2], line 6:"):
        assert text in output.data["text/html"].replace("&#160;", " ")
    assert shell("loss.name") == "loss"


def test_run_prints_values(shell):
    shown = shell.run("%%nbflow --run loss a --feed {b: -3} --no-draw\n" + SCALARS)
    assert (shown.stdout, shown.outputs) == ("loss = 16.0\na = 2.0\n", [])


@pytest.mark.parametrize("feeds", ["{b: -3}", "given", '"{b: -3}"', "{'b': -3}", "dict(b=-3)"])
def test_feeds_put_values_and_gradients_in_the_picture(shell, feeds):
    text = shell.text(f"%%nbflow --feed {feeds} --grads\n{SCALARS}\ngiven = {{b: -3}}")
    assert "a = 2, grad -24" in text
    assert "loss = 16, grad 1" in text


def test_backend_lasts_and_device_places(shell):
    shell.run("%%nbflow --backend reference --device cpu:0 --no-draw\n" + SCALARS)
    assert nf.default_session().backend == "reference"
    assert shell("loss").node.origin.device == "cpu:0"


def test_help_lists_every_flag_and_runs_nothing(shell):
    shown = shell.run("%%nbflow --help\nran = 1")
    for flag in (
        "--backend",
        "--precision",
        "--device",
        "--run",
        "--feed",
        "--grads",
        "--keep",
        "--no-draw",
    ):
        assert f"  {flag}" in shown.stdout
    assert "ran" not in shell.names
    assert shell.run("%%nbflow --help").stdout == shown.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kep", "Did you mean --keep?"),
        ("one two", "does not know 'two'"),
        ("--backend tpu", "invalid choice"),
        ("--device moon", "moon"),
        ("--run", "at least one"),
        ("--run los", "name 'los' is not defined"),
        ("--run np", "--run takes tensors"),
        ("--feed [1]", "--feed takes a dict"),
        ("--feed {b: }", "SyntaxError"),
        ("--grads --no-draw", "leaves out"),
        ("'open", "No closing quotation"),
    ],
)
def test_a_bad_line_is_explained_and_binds_nothing(shell, line, message):
    shown = shell.run(f"%%nbflow {line}\n{SCALARS}", fails=UsageError)
    assert message in shown.stderr
    assert "Traceback" not in shown.stdout
    assert "loss" not in shell.names


def test_the_body_has_ipython_syntax_and_shows_its_last_expression(shell):
    shown = shell.run("%%nbflow\n\nhere = %pwd\nw = nf.variable([1.0])\nprint('built')\n6 * 7")
    assert shown.stdout == "built\n"
    assert shown.outputs[0].data["text/plain"] == "42"
    assert shell("w").node.origin.line == 4


def test_a_cell_without_tensors_shows_nothing(shell):
    assert shell.run("%%nbflow\nn = 3").outputs == []


def test_a_cell_run_100_times_leaves_what_it_left_the_first_time(shell):
    def state():
        gc.collect()
        nodes = sum(type(x) is Node for x in gc.get_objects())
        weights = {v.name: v.initial.tolist() for v in shell("net").variables().values()}
        return nodes, weights, [device.live_bytes for device in nf.default_session().devices]

    cell = f"%%nbflow --run loss --feed {FEEDS} --no-draw\n{MODEL}"
    printed, first = shell.run(cell).stdout, state()
    assert {shell.run(cell).stdout for _ in range(99)} == {printed}
    assert state() == first


def test_two_cells_draw_different_weights(shell):
    shell.run("%%nbflow\none = nf.nn.Dense(3, 3)")
    shell.run("%%nbflow\ntwo = nf.nn.Dense(3, 3)")
    assert not np.array_equal(shell("one.weight.initial"), shell("two.weight.initial"))


@pytest.mark.parametrize("name", ["model", ""])
def test_what_was_built_on_a_replaced_cell_names_it(shell, name):
    shell.run(f"%%nbflow {name} --no-draw\n{SCALARS}")
    shell.run("twice = 2 * loss\nold_b = b")
    shell.run(f"%%nbflow {name} --no-draw\n{SCALARS}\nextra = a + 1")
    for use in ("nf.run(twice, {old_b: 1})", "nf.draw(twice)"):
        with pytest.warns(nf.StaleGraphWarning, match=f"the cell '{name or 'a, b, loss'}'"):
            shell(use)


def test_a_cell_that_builds_on_another_does_not_replace_it(shell):
    shell.run("%%nbflow --no-draw\nh = nf.variable(1.0)")
    shell.run("%%nbflow --no-draw\nh = h * 2")
    with warnings.catch_warnings(action="error"):
        assert shell("nf.run(h)") == 2


@pytest.mark.parametrize(
    ("mistake", "error"),
    [("logits @ nf.ones((4, 2))", nf.ShapeError), ("raise KeyboardInterrupt", KeyboardInterrupt)],
)
def test_a_failing_cell_leaves_the_earlier_model(shell, mistake, error):
    shell.run("%%nbflow model --no-draw\n" + MODEL)
    shell.run("nf.default_session().assign(net.layers[2].bias, [5, 0, 0])")
    loss, value = shell("loss"), shell(f"nf.run(loss, {FEEDS})")
    shell.run(f"%%nbflow model\n{MODEL}fresh = 1\n{mistake}", fails=error)
    assert shell("loss") is loss
    assert "fresh" not in shell.names
    with warnings.catch_warnings(action="error"):
        assert shell(f"nf.run(loss, {FEEDS})") == value


def test_updates_are_drawn_as_writes(shell):
    cell = f"%%nbflow\n{SCALARS}\nupdates = {{a: a - 0.1 * nf.grad(loss, a)}}"
    assert "1 update" in shell.text(cell)


def test_loading_the_extension_again_keeps_the_earlier_runs(shell):
    shell.run("%%nbflow model --no-draw\n" + SCALARS)
    shell.run("%reload_ext nbflow")
    assert shell.run("%%nbflow model --keep --no-draw\n" + SCALARS).stdout == "Kept: a\n"


@pytest.mark.parametrize("feeds", ["b=-3", "b: -3", "np.array(-3)", "b=-3 a=2"])
def test_a_feed_whose_meaning_is_plain_is_taken(shell, feeds):
    shown = shell.run(f"%%nbflow --run loss --feed {feeds} --no-draw\n{SCALARS}")
    assert shown.stdout == "loss = 16.0\n"


@pytest.mark.parametrize(
    ("line", "error", "remedy"),
    [
        ("--feed np.eye(4)", UsageError, "such as {x: ..., y: ...}"),
        ("--feed {np.eye(4): x}", UsageError, "each placeholder before its array"),
        ("--feed {3: np.eye(4)}", UsageError, "keys of --feed are placeholders"),
        ("--feed {x: np.eye(5), y: range(5)}", nf.NbflowError, "(batch, 4)"),
        ("model --grads los", UsageError, "no tensor of that name"),
        ("--grads los", UsageError, "Did you mean loss?"),
        ("--grads", nf.FeedError, "after --feed"),
        ("--run loss", nf.FeedError, "x"),
    ],
)
def test_a_bad_feed_or_loss_quotes_the_first_line(shell, line, error, remedy):
    message = str(shell.run(f"%%nbflow {line}\n{MODEL}", fails=error).error)
    assert f"Cell In[2], line 1:  %%nbflow {line}" in message
    assert remedy in message


def test_grads_needs_a_scalar_and_takes_its_name(shell):
    error = shell.run(
        "%%nbflow --grads\nv = nf.variable([1.0, 2.0]) * 2", fails=nf.GraphError
    ).error
    assert "line 1:  %%nbflow --grads" in str(error) and "loss = nf.mean(...)" in str(error)
    cell = "%%nbflow m --grads other\na = nf.variable(2.0)\nloss = a * 3\nother = a * 5"
    assert "a = 2, grad 5" in shell.text(cell)


def test_a_failed_cell_takes_its_back_end_and_precision_back(shell):
    shell.run("%%nbflow --backend cpu --precision tf32\nn = 1")
    shell.run("%%nbflow --backend reference --precision float32\n1 / 0", fails=ZeroDivisionError)
    assert (nf.default_session().backend, nf.default_session().precision) == ("cpu", "tf32")


def test_the_body_can_await_on_the_kernels_own_loop(kernel):
    kernel.run("%load_ext nbflow\nimport asyncio, nbflow as nf")
    kernel.run("task = asyncio.ensure_future(asyncio.sleep(0.05, 3.0))")
    cell = kernel.run("%%nbflow --run h\nw = nf.variable(await task)\nh = w * 2\nawait task")
    assert cell.stdout == "h = 6.0\n"
    assert cell.displays[0]["text/plain"] == "3.0"
    failed = kernel.run("%%nbflow\nw = await task\n1 / 0", may_fail=True)
    assert failed.error["ename"] == "ZeroDivisionError"
    assert kernel.evaluate("w.name") == "w"


def test_a_module_may_be_a_dataclass(shell):
    shell.run(
        "import dataclasses\n@dataclasses.dataclass\nclass Scale(nf.nn.Module):\n"
        "    w: nf.Tensor\n    def __call__(self, x): return self.w * x"
    )
    cell = "%%nbflow --keep\nnet = Scale(nf.variable(2.0))\nout = net(nf.placeholder((3,)))"
    assert "net: Scale" in shell.run(cell).outputs[0].data["text/html"].replace("&#160;", " ")
    assert shell.run(cell).stdout == "Kept: net.w\n"


@pytest.mark.parametrize(
    ("start", "cell"),
    [
        ("h = nf.placeholder(('batch', 4))", "h = nf.tanh(nf.nn.Dense(4, 4)(h))"),
        ("h = []", "h.append(nf.nn.Dense(4, 4))"),
        ("h = nf.nn.Sequential()", "h = nf.nn.Sequential(h, nf.nn.Dense(4, 4))"),
    ],
)
def test_cells_that_build_on_each_other_share_no_draws_and_repeat_as_a_whole(shell, start, cell):
    def weights():
        shell.run(start)
        for _ in range(3):
            shell.run(f"%%nbflow --no-draw\n{cell}")
        h = shell("h")
        if not isinstance(h, nf.Tensor):
            h = nf.nn.Sequential(*h if isinstance(h, list) else [h])(np.ones((1, 4)))
        found = (node.outputs[0] for node in ordered([h]))
        return [v.initial.tobytes() for v in found if isinstance(v, nf.Variable) and v.ndim == 2]

    first = weights()
    assert len(set(first)) == 3
    assert weights() == first
