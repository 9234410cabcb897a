"""The device panel, without a browser."""

import html
import re

import pytest

import nbflow as nf
from nbflow.notebook.widgets.panel_form import Form, Row
from nbflow.runtime.config.host import Host
from nbflow.runtime.config.site import Site
from tests.runtime.machines import MIB, cards, cpus, resolved, split

pytest.importorskip("ipywidgets")
pytest.importorskip("psutil")


def everything(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from everything(child)


def controls(panel, label):
    return [each for each in everything(panel) if getattr(each, "description", "") == label]


def press(panel, label, number=0):
    """Click a button, and return all the text that the panel then shows."""
    controls(panel, label)[number].click()
    return "\n".join(each.value for each in controls(panel, "") if hasattr(each, "value"))


def form(config, count=2):
    return Form(config, cards(count), Host(8, 16384 * MIB), Site())


@pytest.mark.parametrize(
    "config",
    [
        nf.DeviceConfig(),
        nf.DeviceConfig(cpu_count=3, devices_per_gpu=2, memory_fraction=0.5),
        nf.DeviceConfig(gpus=[nf.VirtualDevices([0.5, 3], [0, -1], [2, 1])], visible_gpus=[1]),
    ],
)
def test_a_form_that_is_not_edited_changes_nothing(config):
    assert form(config).config() == config


def test_editing_one_card_gives_a_valid_configuration_for_all():
    edited = form(nf.DeviceConfig())
    edited.sections[1].rows = [Row(1024, -1, 0.25), Row(), Row()]
    assert [name for name, _ in edited.named_rows(edited.sections[1])] == [
        "gpu:1",
        "gpu:2",
        "gpu:3",
    ]
    specs = resolved(edited.config(), cards(2))[:4]
    assert [spec.memory_limit_bytes // MIB for spec in specs] == [8192, 1024, 3584, 3584]
    assert (specs[1].priority, specs[1].part) == (-1, (0, 0.25))


def test_sliders_stay_within_the_card():
    section = form(split("gpu", 100)).sections[0]
    stops = section.limits(section.rows[0])
    assert (max(stops), section.most_urgent) == (8192, -1) and {100, 512, 1024} <= set(stops)


def test_apply_configures_and_the_code_reproduces_it(backend):
    with nf.Session(backend, split(backend, 64)) as session, nf.Session("reference") as fresh:
        panel = nf.device_panel(session)
        assert "Not applied" in press(panel, "Add device")
        controls(panel, "memory")[1].value = 128
        controls(panel, "priority")[1].value = -1
        controls(panel, "threads")[0].value = 1
        assert session.config == split(backend, 64)
        shown = press(panel, "Apply")
        assert session.config == split(backend, 64, 128, priority=(0, -1), threads=1)
        code = html.unescape(re.search(r"(?s)<pre.*?>(.*)</pre>", shown)[1])
        exec(code, {"nf": nf, "session": fresh})
        assert (fresh.backend, fresh.config) == (backend, session.config)


def test_a_refusal_and_a_warning_show_in_place():
    with nf.Session("cpu", cpus(64, 64)) as session:
        with nf.device("cpu:1"):
            w = nf.variable(1.0, name="<b>")
        session.run(w)
        panel = nf.device_panel(session)
        press(panel, "Remove", 1)
        assert "&lt;b&gt; is placed on cpu:1" in press(panel, "Apply")
        assert len(session.devices) == 2
        controls(panel, "soft placement")[0].value = True
        controls(panel, "back end")[0].value = "reference"
        assert "With soft placement" in press(panel, "Apply")
        assert (session.backend, len(session.devices)) == ("reference", 1)


def test_the_newest_panel_follows_code_in_later_cells(kernel):
    kernel.run("import nbflow as nf\nnf.default_session().configure('cpu'); nf.device_panel()")
    (bundle,) = kernel.run("panel = nf.device_panel(); panel").displays
    assert bundle["text/plain"] == "Devices of the cpu back end:\n  cpu:0  no limit, priority 0"
    assert "outside the pools" in bundle["text/html"]
    assert "application/vnd.jupyter.widget-view+json" in bundle
    kernel.run("nf.default_session().configure(config=nf.DeviceConfig(nf.VirtualDevices([7])))")
    assert "limit 7 MiB" in kernel.evaluate("panel.children[-1].value")
    assert not kernel.run("nf.default_session().close()").outputs


def typing_boxes(panel):
    return [each for each in everything(panel) if type(each).__name__ == "Text"]


def limits(session):
    return [device.memory_limit_bytes / MIB for device in session.devices]


@pytest.mark.parametrize(("text", "mb"), [("300", 300), (" 0.5 GiB", 512), ("1,000mb", 1000)])
def test_a_typed_limit_is_applied(text, mb):
    with nf.Session("cpu", cpus(64)) as session:
        panel = nf.device_panel(session)
        typing_boxes(panel)[0].value = text
        assert controls(panel, "memory")[0].value == mb
        assert "Applied." in press(panel, "Apply")
        assert limits(session) == [mb]


@pytest.mark.parametrize("text", ["lots", "0", "-5", "1,5 GiB"])
def test_a_typed_limit_that_is_not_one_is_refused_until_the_slider_moves(text):
    with nf.Session("cpu", cpus(64)) as session:
        panel = nf.device_panel(session)
        typing_boxes(panel)[0].value = text
        shown = press(panel, "Apply")
        assert "is not a memory limit" in shown and "Applied." not in shown
        controls(panel, "memory")[0].value = 128
        press(panel, "Apply")
        assert limits(session) == [128]


def test_the_rest_stays_the_rest():
    with nf.Session("cpu", cpus(64, 64)) as session:
        panel = nf.device_panel(session)
        controls(panel, "memory")[1].value = 0
        press(panel, "Apply")
        whole = sum(limits(session))
        for each in (panel, nf.device_panel(session)):
            assert "\nthe rest\n" in press(each, "Refresh")
        controls(panel, "memory")[0].value = 256
        press(panel, "Apply")
        assert limits(session) == [256, whole - 256]
        assert 'memory_limit_mb=[256, "rest"]' in html.unescape(press(panel, "Refresh"))
        assert "cpu:1  the rest" in repr(panel)


def test_an_older_panel_does_not_undo_a_newer_change():
    with nf.Session("cpu", cpus(64)) as session:
        older, newer = nf.device_panel(session), nf.device_panel(session)
        controls(newer, "memory")[0].value = 128
        controls(newer, "precision")[0].value = "tf32"
        press(newer, "Apply")
        press(older, "Apply")
        assert (limits(session), session.precision) == ([128], "tf32")
        session.configure(config=cpus(32))
        assert "Nothing was applied" in press(older, "Apply")
        assert (limits(session), controls(older, "memory")[0].value) == ([32], 32)


def test_the_code_calls_the_session_by_its_name():
    with nf.Session("cpu") as mine:
        assert ">mine.configure(" in press(nf.device_panel(mine), "Refresh")
    assert ">nf.default_session().configure(" in press(
        nf.device_panel(nf.default_session()), "Refresh"
    )
