"""Pictures and their widgets in JupyterLab."""

import io

import numpy as np
import pytest

from nbflow.viz import palette

pytestmark = pytest.mark.slow

START = "%load_ext nbflow\nimport nbflow as nf"
BACKPROP = """\
a, b, c = nf.variable(2), nf.variable(-3), nf.variable(10)
loss = (a * b + c) ** 2
nf.backprop(loss)"""
MODEL = """\
%%nbflow model
x = nf.placeholder(("batch", 4), name="<b>น้ำหนัก")
net = nf.nn.Sequential(nf.nn.Dense(4, 8), nf.relu, nf.nn.Dense(8, 3))
logits = net(x)"""


def test_the_slider_steps_through_both_passes(lab):
    notebook = lab.open(START, BACKPROP)
    notebook.run_all()
    output = notebook.output(1)
    handle = output.locator(".noUi-handle")
    for words in ("v1 = a * b", "= 4", "4**2 = 16", "grad(loss) = 1", "= 8", "grad(c)", "= -24"):
        assert "grad -24" not in output.locator(".nbflow svg").text_content()
        handle.press("ArrowRight")
        output.locator(".widget-html").get_by_text(words).first.wait_for()
    numbers = output.locator(".nbflow svg text").all_text_contents()
    assert {"16", "grad -24", "grad 16", "grad 8"} <= set(numbers)


def test_a_menu_opens_a_block(lab):
    notebook = lab.open(START, MODEL, "nf.explore(logits, depth=1)")
    notebook.run_all()
    output = notebook.output(2)
    output.locator(".nbflow svg").get_by_text("layers.0: Dense").wait_for()
    assert "matmul" not in output.locator(".nbflow svg").text_content()
    output.locator("select").first.select_option(label="net/layers.0")
    output.locator(".nbflow svg").get_by_text("matmul").wait_for()
    output.locator("select").first.locator("option", has_text="layers.0").wait_for(state="detached")
    assert output.locator("select").first.input_value() == "Open a block…"
    output.locator("select").first.select_option(label="net/layers.2")
    output.locator(".nbflow svg").get_by_text("matmul").nth(1).wait_for()


def test_a_picture_follows_the_theme_and_a_wide_one_scrolls(lab):
    wide = "h = x\nfor n in range(1, 30): h = h @ nf.ones((h.shape[1], n))\n"
    notebook = lab.open(START, MODEL, wide + "nf.draw(h, direction='right')")
    notebook.run_all()
    title = notebook.output(1).locator(".nbflow svg").get_by_text("<b>น้ำหนัก")
    for theme, ink in {"dark": palette.DARK[palette.INK], "light": palette.INK}.items():
        notebook.set_theme(theme)
        shown = title.evaluate("text => getComputedStyle(text).fill")
        assert shown == f"rgb{tuple(bytes.fromhex(ink[1:]))}"
    frame = notebook.output(2).locator(".nbflow")
    assert frame.evaluate("frame => frame.scrollWidth / frame.clientWidth") > 2


def test_a_saved_notebook_shows_its_pictures_untrusted(lab):
    notebook = lab.open(START, MODEL, BACKPROP, "nf.explore(logits)")
    notebook.run_all()
    untrusted = lab.open_saved(notebook.save())
    assert not untrusted.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted")
    for cell in (1, 2, 3):
        image = untrusted.output(cell).locator("img")
        image.wait_for()
        assert image.evaluate("image => image.decode().then(() => image.clientWidth)") > 200
        assert "matmul" not in untrusted.output(cell).inner_text()
    untrusted.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
    for _ in range(2):  # the style sheet of a fresh picture leaves the untrusted ones alone
        untrusted.command("notebook:run-cell-and-select-next")
    untrusted.output(1).locator(".nbflow svg").wait_for()
    assert untrusted.output(2).locator("img").is_visible()
    untrusted.output(2).get_by_text("The 8 steps").click()
    untrusted.output(2).get_by_text("8 * (-3) = -24").wait_for()


def test_a_saved_notebook_stays_readable_with_a_new_kernel(lab):
    notebook = lab.open(
        START, MODEL, BACKPROP, "nf.explore(logits)", "nf.device_panel()", width=560
    )
    notebook.run_all()
    notebook.output(4).get_by_role("button", name="Apply").wait_for()
    assert notebook.page.get_by_text("Run this cell").count() == 0
    notebook.reopen()
    assert notebook.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(2).trusted")
    for cell, text in {2: "The 8 steps", 3: "layers.0: Dense", 4: "In force"}.items():
        notebook.output(cell).get_by_text("Run this cell to get its controls").wait_for()
        assert notebook.output(cell).get_by_text(text).first.is_visible()
        assert "model not found" not in notebook.output(cell).inner_text()


def test_backprops_words_wrap_and_a_figure_follows_the_theme(lab):
    long = "nf.backprop(nf.variable(2.0, name='a_weight_with_a_long_name_' * 5) ** 2)"
    plot = "t = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)\n"
    notebook = lab.open(START, long, plot + "nf.plot_curves(t.fit(steps=9))", width=560)
    notebook.run_all()
    line = notebook.output(1).get_by_text("= 2").first
    assert line.bounding_box()["x"] + line.evaluate("line => line.scrollWidth") <= 560
    image = pytest.importorskip("matplotlib.image")
    for theme, shade in {"light": 1, "dark": 0x11 / 255}.items():
        notebook.set_theme(theme)
        pixels = image.imread(io.BytesIO(notebook.output(2).locator("img").screenshot()))
        assert np.median(pixels[..., :3]) == pytest.approx(shade, abs=0.02)
