"""The live display of a fit, in a real kernel."""

import gc
import json

import pytest

MODEL = """%%nbflow model --no-draw
x = nf.placeholder(("batch", 64))
y = nf.placeholder(("batch",), "int64")
net = nf.nn.Sequential(nf.nn.Dense(64, 16), nf.relu, nf.nn.Dense(16, 10))
loss = nf.softmax_cross_entropy(net(x), y)
"""
TRAINER = "trainer = nf.Trainer(loss, nf.optim.Adam(1e-2)); data = {x: d.train_x, y: d.train_y}\n"


def prepare(kernel):
    kernel.run("%load_ext nbflow\nimport nbflow as nf\nd = nf.datasets.digits()")
    kernel.run(MODEL)
    kernel.run(TRAINER)


def page(cell):
    return cell.displays[-1]["text/html"] if cell.displays else ""


def test_prints_survive_and_each_cell_keeps_its_own_display(kernel):
    prepare(kernel)
    first = kernel.run(
        "class Talk:\n"
        "    def on_epoch(self, trainer): print('epoch', len(trainer.history['loss']))\n"
        "history = trainer.fit(data, epochs=30, callbacks=[Talk()])"
    )
    assert (first.stdout, first.stderr) == ("".join(f"epoch {n + 1}\n" for n in range(30)), "")
    kinds = [message["msg_type"] for message in first.messages]
    assert (kinds.count("display_data"), kinds.count("clear_output")) == (1, 0)
    assert "update_display_data" in kinds
    before = page(first)
    assert "Finished · epoch 30/30" in before
    assert "gradient norm" in before
    second = kernel.run(TRAINER + "history = trainer.fit(data, steps=100_000, batch_size=4)")
    assert page(first) == before
    assert "step 100,000/100,000" in page(second)
    assert len(json.dumps(second.outputs)) < 200_000
    assert "image/png" in kernel.run("nf.plot_curves([history, trainer])").displays[0]


@pytest.mark.slow
def test_the_kernel_s_interrupt_stops_a_fit_which_then_resumes(kernel):
    prepare(kernel)
    cell = kernel.start("trainer.fit(data, epochs=10**6)")
    kernel.wait(lambda: "left" in page(cell))
    kernel.interrupt()
    kernel.wait(lambda: cell.done)
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert "Nothing is lost" in cell.stdout
    assert "Interrupted" in page(cell)
    epochs = kernel.evaluate("len(trainer.history['loss'])") + 2
    kernel.run(f"resumed = trainer.resume(epochs={epochs})")
    kernel.run(MODEL)
    kernel.run(TRAINER + f"trainer.fit(data, epochs={epochs})")
    assert kernel.evaluate("resumed == trainer.history and resumed is not trainer.history")


def test_a_trainer_of_a_replaced_cell_warns_once_a_call(kernel):
    prepare(kernel)
    assert kernel.run("trainer.fit(data)").stderr == ""
    kernel.run(MODEL)
    for call in ("fit(data, epochs=2)", "evaluate(data)"):
        warning = kernel.run(f"trainer.{call}").stderr
        assert warning.count("StaleGraphWarning") == 1
        assert "earlier run of the cell 'model'" in warning


def test_a_background_fit_updates_its_own_cell_and_shows_its_failure(kernel):
    prepare(kernel)
    cell = kernel.run("history = trainer.fit(data, epochs=10**6, background=True)")
    other = kernel.run("trainer.set_learning_rate(1e30)")
    kernel.wait(lambda: "Failed" in page(cell))
    assert "NonFiniteError: In step" in page(cell)
    assert "first NaN" in page(cell)
    assert other.outputs == []
    assert "application/vnd.jupyter.widget-view+json" in cell.displays[0]


def test_a_cell_that_trains_holds_no_more_memory_when_it_is_run_again(shell):
    shell.run("d = nf.datasets.digits(); nf.default_session().configure('reference')")
    cell = MODEL + TRAINER + "trainer.fit(data, steps=1, validation=data)"
    charged = []
    gc.disable()
    try:
        for _ in range(4):
            shell.run(cell)
            charged.append(shell("nf.default_session().devices[0].charged_bytes"))
    finally:
        gc.enable()
    assert charged == charged[:1] * 4


ENDLESS = "trainer.fit(data, epochs=10**6, background=True);"


@pytest.mark.parametrize("cell", [ENDLESS, TRAINER + ENDLESS])
def test_running_a_background_fits_cell_again_stops_the_earlier_fit(kernel, cell):
    prepare(kernel)
    first = kernel.run(cell)
    kernel.run("earlier = trainer")
    assert kernel.evaluate("earlier.status") == "running"
    second = kernel.run(cell)
    assert "has been stopped at step" in second.stdout
    assert "Stopped ·" in page(first)
    assert kernel.evaluate("trainer.status") == "running"


def test_running_a_quiet_background_fits_cell_again_stops_it_too(kernel):
    prepare(kernel)
    cell = "trainer = nf.Trainer(loss, nf.optim.SGD(0.01), quiet=True)\n" + ENDLESS
    kernel.run(cell)
    kernel.run("earlier = trainer")
    assert "has been stopped at step" in kernel.run(cell).stdout
    kernel.wait(lambda: kernel.evaluate("earlier.status") == "stopped")


def test_a_background_fit_shows_its_prints_its_pictures_and_its_rate(kernel):
    prepare(kernel)
    cell = kernel.run(
        "class Talk:\n"
        "    def on_epoch(self, trainer): print('<b>epoch', len(trainer.history['loss']))\n"
        "show = nf.Show(lambda trainer: d.train_x[:3].reshape(3, 8, 8))\n"
        "trainer = nf.Trainer(loss, nf.optim.SGD(0.5, schedule=nf.optim.linear(1, end=0.5)))\n"
        "trainer.fit(data, epochs=3, callbacks=[Talk(), show], background=True);"
    )
    other = kernel.run("trainer.wait(); print('mine')")
    kernel.wait(lambda: "Finished" in page(cell))
    assert other.stdout == "mine\n"
    assert "&lt;b&gt;epoch 1\n&lt;b&gt;epoch 2\n&lt;b&gt;epoch 3" in page(cell)
    assert page(cell).count("data:image/png") == 3
    assert "scheduled rate 0.25" in page(cell)


def test_the_slider_follows_the_rate_that_code_sets(kernel):
    prepare(kernel)
    kernel.run(ENDLESS)
    kernel.run("from nbflow.notebook.live import _background as fits\ntrainer.pause()")
    kernel.run("trainer.set_learning_rate(3e-9)")
    assert kernel.evaluate("fits[0].buttons.slider.value") == pytest.approx(3e-9)
    assert kernel.evaluate("trainer.learning_rate") == pytest.approx(3e-9)
