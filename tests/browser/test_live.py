"""The buttons of a background fit, in real JupyterLab."""

import pytest

from tests.notebook.test_live import MODEL, TRAINER

pytestmark = pytest.mark.slow


def test_pause_the_slider_and_stop(lab):
    from playwright.sync_api import expect

    notebook = lab.open(
        "%load_ext nbflow\nimport nbflow as nf\nd = nf.datasets.digits()",
        MODEL,
        TRAINER + "history = trainer.fit(data, epochs=10**6, background=True)",
    )
    notebook.run_all()
    output = notebook.output(2)
    output.get_by_text("left").wait_for()

    output.get_by_role("button", name="Pause").click()
    output.get_by_text("Paused ·").wait_for()
    held = notebook.evaluate("trainer.step")
    for _ in range(10):
        output.locator(".noUi-handle").press("ArrowLeft")
    notebook.wait_for("abs(trainer.learning_rate / 1e-3 - 1) < 1e-6")
    assert notebook.evaluate("trainer.step") == held

    output.get_by_role("button", name="Resume").click()
    notebook.wait_for(f"trainer.step > {held}")
    assert notebook.evaluate("float(nf.run(trainer.optimizer.lr))") == pytest.approx(1e-3)

    notebook.evaluate("trainer.set_learning_rate(3e-5)")  # between two stops of the slider
    expect(output.locator("input")).to_have_value("0.00003", timeout=60_000)

    output.get_by_role("button", name="Stop").click()
    output.get_by_text("Nothing is lost").wait_for()
    assert notebook.evaluate("trainer.learning_rate") == pytest.approx(3e-5)
    output.locator("button:disabled", has_text="Stop").wait_for()
    notebook.wait_for("trainer.status == 'stopped'")
    assert f"step {notebook.evaluate('trainer.step'):,}/" in output.inner_text()

    untrusted = lab.open_saved(notebook.save()).output(2)
    untrusted.get_by_text("Stopped ·").wait_for()
    picture = untrusted.locator("img")
    assert picture.is_visible()
    assert picture.evaluate("image => image.naturalWidth") > 0


START = "%load_ext nbflow\nimport nbflow as nf, pathlib\nd = nf.datasets.digits()"


def visible(output, text):
    return output.get_by_text(text).locator("visible=true")


def test_a_background_fit_stays_live_after_a_reload_and_an_edit_of_its_cell(lab):
    fit = TRAINER + "history = trainer.fit(data, epochs=10**6, background=True)"
    notebook = lab.open(START, MODEL, fit)
    notebook.run_all()
    output = notebook.output(2)
    output.get_by_text("left").wait_for()
    notebook.run_cell(2, "print('edited')")
    output.get_by_text("edited").wait_for()
    output.get_by_text("left").wait_for()

    notebook.reload()
    output.get_by_role("button", name="Pause").click()
    visible(output, "Paused ·").wait_for()
    notebook.run_cell(1, "print('another cell')")
    notebook.output(1).get_by_text("another cell").wait_for()
    notebook.wait_until_idle()
    assert notebook.output(1).inner_text().strip() == "another cell"
    output.get_by_role("button", name="Stop").click()
    visible(output, "Stopped ·").wait_for()
    assert visible(output, "Running ·").count() == 0
    assert f"step {notebook.evaluate('trainer.step'):,}/" in output.inner_text()

    notebook.reopen()  # what was saved is the frame from before the reload, and says so
    output.get_by_text("still running when the notebook was saved").wait_for()
    assert "model not found" not in output.inner_text()


def test_a_background_fit_comes_back_to_a_page_that_was_reloaded_unsaved(lab):
    fit = TRAINER + "history = trainer.fit(data, epochs=10**6, background=True)"
    notebook = lab.open(START, MODEL, fit, "print('next')")
    for number in range(3):
        notebook.run_cell(number)
    notebook.output(2).get_by_text("left").wait_for()
    notebook.reload(save=False)
    assert notebook.output(2).inner_text() == ""

    notebook.run_cell(3)
    output = notebook.output(3)
    output.get_by_role("button", name="Stop").click()
    visible(output, "Stopped ·").wait_for()
    assert visible(output, "Running ·").count() == 0
    assert f"step {notebook.evaluate('trainer.step'):,}/" in output.inner_text()


def test_a_blocking_fit_shows_its_end_after_a_reload(lab):
    fit = (
        "class UntilTold:\n"
        "    def on_epoch(self, trainer):\n"
        "        if pathlib.Path('enough').exists(): trainer.stop()\n"
        f"{TRAINER}history = trainer.fit(data, epochs=10**6, callbacks=[UntilTold()])"
    )
    notebook = lab.open(START, MODEL, fit)
    for number in range(3):
        notebook.run_cell(number)
    output = notebook.output(2)
    output.locator(".widget-html").wait_for(state="attached")
    notebook.reload()
    (lab.folder / "enough").touch()
    visible(output, "Stopped ·").wait_for()
    assert visible(output, "Running ·").count() == 0
    assert "still running" not in output.inner_text()
