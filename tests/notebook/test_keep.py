"""`%%nbflow --keep`: editing a cell without losing the training."""

import numpy as np
import pytest

import nbflow as nf

MODEL = """\
%%nbflow model --no-draw {flags}
x = nf.placeholder(("batch", 4))
y = nf.placeholder(("batch",), "int64")
net = nf.nn.Sequential(nf.nn.Dense(4, 8), nf.{activation}, nf.nn.Dense(8, {classes}))
loss = nf.softmax_cross_entropy(net(x), y)
"""
TRAINER = "trainer = nf.Trainer(loss, nf.optim.{}(0.01))\n"
FIT = "trainer.fit({x: np.eye(4), y: [0, 1, 2, 0]}, epochs=3, batch_size=None, shuffle=False);"
WEIGHTS = "nf.run(net.variables())"


def model(flags="", activation="relu", classes=3):
    return MODEL.format(flags=flags, activation=activation, classes=classes)


def test_weights_that_still_fit_are_kept_and_the_rest_is_reported(shell):
    shell.run(model() + "gone = nf.variable(1.0)")
    shell.run(TRAINER.format("Adam") + FIT)
    trained = shell(WEIGHTS)
    shown = shell.run(model("--keep", "tanh", 5) + "scale = nf.variable(1.0)")
    assert shown.stdout.splitlines() == [
        "Kept: net.layers.0.weight, net.layers.0.bias",
        "Reset: net.layers.2.weight (was (8, 3), is (8, 5)), "
        "net.layers.2.bias (was (3,), is (5,)), scale (new)",
        "Dropped: gone",
    ]
    now = shell(WEIGHTS)
    assert trained["layers.0.bias"].any()
    np.testing.assert_array_equal(now["layers.0.bias"], trained["layers.0.bias"])
    assert not now["layers.2.bias"].any()


def test_without_it_the_weights_start_again(shell):
    shell.run(model())
    fresh = shell(WEIGHTS)
    shell.run(TRAINER.format("Adam") + FIT)
    shell.run(model())
    np.testing.assert_equal(shell(WEIGHTS), fresh)


@pytest.mark.parametrize("cells", ["one", "two", "one that also fits"])
def test_training_goes_on_as_if_the_cell_had_not_been_run_again(shell, cells):
    def build_and_fit(flags):
        trainer = TRAINER.format("Adam")
        texts = {
            "one": [model(flags) + trainer, FIT],
            "two": [model(flags), f"%%nbflow training --no-draw {flags}\n{trainer}", FIT],
            "one that also fits": [model(flags) + trainer + FIT],
        }
        return "".join(shell.run(text).stdout for text in texts[cells])

    build_and_fit("")
    shell.run(FIT)
    unbroken = shell(WEIGHTS)
    build_and_fit("")
    assert "trainer (Adam)" in build_and_fit("--keep").partition("Reset")[0]
    np.testing.assert_equal(shell(WEIGHTS), unbroken)


def test_another_kind_of_optimiser_starts_afresh(shell):
    shell.run(model() + TRAINER.format("Adam") + FIT)
    report = shell.run(model("--keep") + TRAINER.format("RMSprop")).stdout
    assert "Reset: trainer (RMSprop) (new)\nDropped: trainer (Adam)" in report


def test_a_failed_edit_loses_nothing(shell):
    shell.run(model() + TRAINER.format("Adam") + FIT)
    trained = shell(WEIGHTS)
    shell.run(model("--keep") + "1 / 0", fails=ZeroDivisionError)
    np.testing.assert_equal(shell(WEIGHTS), trained)
    shell.run(model("--keep"))
    np.testing.assert_equal(shell(WEIGHTS), trained)


def test_a_first_run_says_that_there_is_nothing_to_keep(shell):
    assert "first run" in shell.run(model("--keep")).stdout


def test_an_old_trainer_names_the_cell_to_run_again(shell):
    shell.run(model())
    shell.run(TRAINER.format("Adam") + "data = {x: np.eye(4), y: [0, 1, 2, 0]}")
    shell.run(model())
    with pytest.warns(nf.StaleGraphWarning, match="the cell 'model'"):
        shell.run("trainer.fit(data, epochs=1)")


def test_an_old_trainer_on_the_new_placeholders_names_the_cell_too(shell):
    shell.run(model())
    shell.run(TRAINER.format("Adam"))
    shell.run(model())
    with pytest.warns(nf.StaleGraphWarning, match="the cell 'model'"):
        shell.run(FIT, fails=nf.FeedError)


def test_a_cell_that_is_interrupted_while_it_trains_can_be_resumed(shell):
    shell.run(model() + TRAINER.format("Adam") + FIT)
    unbroken = shell(WEIGHTS)
    shell.run(
        "class Stop:\n"
        "    def on_step(self, trainer):\n"
        "        if trainer.step == 1: raise KeyboardInterrupt"
    )
    stopped = FIT.replace("epochs", "callbacks=[Stop()], epochs")
    shell.run(model() + TRAINER.format("Adam") + stopped, fails=KeyboardInterrupt)
    assert shell("trainer.step") == 1
    shell.run("trainer.resume();")
    np.testing.assert_equal(shell(WEIGHTS), unbroken)


ONE_WEIGHT = """%%nbflow {} --no-draw
w = nf.variable(0.0)
trainer = nf.Trainer(-w, nf.optim.SGD(1.0, schedule={}), quiet=True)
trainer.fit(steps=4);"""


@pytest.mark.parametrize(
    ("schedule", "restarts", "end"),
    [
        ("nf.optim.linear(4)", True, 2.5 + 2.5),
        ("nf.optim.linear(4, end=0.5)", True, 3.25 + 3.25),
        ("nf.optim.linear(8)", False, 4.5),
        ("nf.optim.warmup(2)", False, 7.5),
    ],
)
def test_only_a_schedule_that_has_ended_starts_again(shell, schedule, restarts, end):
    shell.run(ONE_WEIGHT.format("", schedule))
    report = shell.run(ONE_WEIGHT.format("--keep", schedule)).stdout
    assert ("its schedule had ended" in report) == restarts
    assert shell("nf.run(w)") == pytest.approx(end)


@pytest.mark.parametrize(("before", "after"), [("", "model"), ("model", "")])
def test_adding_or_removing_the_name_keeps_the_training(shell, before, after):
    shell.run(ONE_WEIGHT.format(before, None))
    shell.run(ONE_WEIGHT.format(f"{after} --keep", None))
    assert shell("nf.run(w)") == 8


def test_training_inside_the_statement_that_builds_is_not_overwritten(shell):
    shell.run(
        "def trained(steps):\n    w = nf.variable(0.0)\n"
        "    nf.Trainer(-w, nf.optim.SGD(1.0), quiet=True).fit(steps=steps)\n    return w"
    )
    shell.run("%%nbflow --keep --no-draw\nw = trained(1)")
    report = shell.run("%%nbflow --keep --no-draw\nw = trained(5)").stdout
    assert report == "Reset: w (changed by the statement that made it)\n"
    assert shell("nf.run(w)") == 5


def test_phases_and_averages_go_on_as_if_the_cell_had_not_been_run_again(shell):
    cell = """%%nbflow m --no-draw {}
a, b = nf.variable(0.0), nf.variable(1.0)
ema = nf.optim.EMA([a, b], 0.5)
lead = nf.Phase("lead", (a - 3) ** 2, nf.optim.Adam(0.1), repeat=2)
phases = [lead, nf.Phase("follow", (a - b) ** 2, nf.optim.Adam(0.1), variables=b)]
trainer = nf.Trainer(phases, updates=ema.updates(), quiet=True)
trainer.fit(steps={});"""
    state = "nf.run([a, b, *ema.averages.values()])"
    shell.run(cell.format("", 6))
    unbroken = shell(state)
    shell.run(cell.format("", 3))
    assert "Reset" not in shell.run(cell.format("--keep", 3)).stdout
    assert shell(state) == unbroken


def test_the_weights_of_layers_without_names_go_by_their_lines(shell):
    cell = "%%nbflow --keep\nh = nf.nn.Dense(1, 1)(nf.ones((1, 1)))\ng = nf.nn.Dense(1, 1)(h)"
    shell.run(cell)
    assert shell.run(cell).stdout == "Kept: weight, bias, weight of line 3, bias of line 3\n"
