"""The device panel, in real JupyterLab."""

import pytest

pytestmark = pytest.mark.slow

START = """%load_ext nbflow
import nbflow as nf, numpy as np
session = nf.default_session()
session.configure("cpu", nf.DeviceConfig(cpu=nf.VirtualDevices([256])))
w = nf.variable(np.zeros(1_000_000))
nf.run([], updates={w: w + 7})"""
LIMITS = "[device.memory_limit_bytes >> 20 for device in session.devices]"


def test_a_slider_and_apply_change_the_limit_and_keep_the_weights(lab):
    notebook = lab.open(START, "nf.device_panel()", width=560)
    notebook.run_all()
    panel = notebook.output(1)
    memory = panel.locator(".widget-slider", has_text="memory").locator(".noUi-handle")
    for shown in (320, 384, 448, 512):
        memory.press("ArrowRight")
        panel.get_by_text(f"{shown} MiB", exact=True).wait_for()
    panel.get_by_role("button", name="Apply").click()
    panel.get_by_text("limit 512 MiB").wait_for()
    table = panel.locator("table")
    assert table.evaluate("table => table.offsetWidth <= table.parentElement.clientWidth")
    assert notebook.evaluate(LIMITS) == [512]
    assert notebook.evaluate("float(nf.run(nf.min(w)))") == 7

    panel.get_by_placeholder("or type MiB").fill("300")
    panel.get_by_text("300 MiB", exact=True).wait_for()
    panel.get_by_role("button", name="Apply").click()
    panel.get_by_text("limit 300 MiB").wait_for()
    panel.get_by_placeholder("or type MiB").fill("0.5 GiB")
    panel.get_by_role("button", name="Apply").click()
    panel.get_by_text("limit 512 MiB").wait_for()

    memory.press("Home")
    panel.get_by_text("1 MiB", exact=True).wait_for()
    panel.get_by_role("button", name="Apply").click()
    panel.get_by_text("The old set-up stays").wait_for()
    assert notebook.evaluate(LIMITS) == [512]

    panel.get_by_role("button", name="Release").click()
    panel.get_by_text("0 B live").wait_for()
    assert notebook.evaluate("float(nf.run(nf.min(w)))") == 7

    untrusted = lab.open_saved(notebook.save()).output(1)
    untrusted.get_by_text("In force").wait_for()
    assert "nf.VirtualDevices(memory_limit_mb=[256])" in untrusted.inner_text()
