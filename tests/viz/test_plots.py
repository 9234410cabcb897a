"""Histories as matplotlib figures, and as the frames of a live display."""

import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import nbflow as nf
from nbflow.train.monitoring.events import Progress
from nbflow.train.monitoring.history import History
from nbflow.viz.plots import charts
from nbflow.viz.plots.chart_svg import charts_svg
from nbflow.viz.plots.frames import Pacer, duration
from nbflow.viz.plots.live_fit import fit_frame
from tests.train.models import Model

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Glyph")

NAMES = ["a::b", "x[0:]", "<b>&", "ความแม่นยำ", "$x$ and $", "_hidden"]
FINISHED = Progress("finished", 12, 12, 3, 3, 1.0, 0.0, background=False)


@pytest.fixture(scope="module")
def runs():
    models = {lr: Model(nf.Session("reference"), optimizer=nf.optim.SGD(lr)) for lr in (0.1, 0.01)}
    return {lr: m.fit(epochs=6, validation=m.validation).trainer for lr, m in models.items()}


@pytest.fixture
def matplotlib():
    return pytest.importorskip("matplotlib.figure")


def history_of(names, values):
    history = History(names)
    history.add_steps(np.array(values, float).reshape(len(values), len(names)), [1] * len(values))
    return history


def heights(ax):
    return [list(line.get_ydata()) for line in ax.lines]


def legend(ax):
    return [text.get_text() for text in (ax.get_legend() or ax.figure.legends[0]).texts]


def test_curves_show_steps_epochs_and_validation(runs, matplotlib):
    figure, history = nf.plot_curves(runs[0.1]), runs[0.1].history
    assert isinstance(figure, matplotlib.Figure)
    for ax, name in zip(figure.axes, ["loss", "accuracy"], strict=True):
        assert heights(ax) == [history.steps[name], history[name], history[f"val_{name}"]]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_runs_are_overlaid_under_their_labels(runs, matplotlib):
    ax = nf.plot_curves(runs).axes[0]
    assert all(trainer.history["loss"] in heights(ax) for trainer in runs.values())
    assert legend(ax) == ["0.1", "0.01", "validation"]
    assert legend(nf.plot_gradients([t.history for t in runs.values()]).axes[-1]) == [
        "run 1",
        "run 2",
    ]


def test_layers_are_shown_over_time_and_side_by_side(runs, matplotlib):
    measured = runs[0.1].history.statistics
    for plot, field in ((nf.plot_gradients, "gradient_norms"), (nf.plot_updates, "update_ratios")):
        over_time, across = plot(runs[0.1]).axes
        assert heights(over_time)[1] == [getattr(s, field)["layers.2"] for s in measured]
        assert heights(across)[0] == list(getattr(measured[-1], field).values())


def test_a_layer_without_a_gradient_keeps_its_place(matplotlib):
    net = nf.nn.Sequential(nf.nn.Dense(2, 2), nf.relu, nf.nn.Dense(2, 1))
    trainer = nf.Trainer(nf.sum(net(nf.zeros((1, 2)))), nf.optim.SGD(0.1), quiet=True)
    across = nf.plot_gradients(trainer.fit(steps=2)).axes[-1]
    low, high = across.get_xlim()
    assert [tick for tick in across.get_xticks() if low <= tick <= high] == [1, 2]


def test_histograms_are_of_the_step_nearest_to_the_one_asked_for(runs, matplotlib):
    axes = nf.plot_histograms(runs, step=12).axes
    assert [ax.get_title("left") for ax in axes] == [
        f"{kind} at step 10" for kind in ("weights", "gradients", "activations")
    ]
    expected = runs[0.1].history.statistics[1].weights["layers.0"].edges
    np.testing.assert_array_equal(axes[0].patches[0].get_data().edges, expected)


def test_names_are_shown_literally(matplotlib):
    history = history_of(["loss", *NAMES], np.ones((3, 7)))
    svg = ElementTree.fromstring(charts_svg(charts.curves({"": history})))
    assert set(NAMES) <= {text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert "<b>" not in fit_frame(history, FINISHED, ["<b>"])["text/html"]
    figure = nf.plot_curves(dict.fromkeys(NAMES, history))
    assert figure._repr_png_()
    assert len(legend(figure.axes[0])) >= len(NAMES)


def test_what_cannot_be_plotted_is_named(matplotlib):
    with pytest.raises(nf.GraphError, match="no step has been taken"):
        nf.plot_curves(Model().trainer)
    with pytest.raises(nf.DTypeError, match="given a float"):
        nf.plot_gradients([0.5, 0.4])


def test_100_000_steps_stay_small_and_keep_a_spike():
    values = np.random.default_rng(0).uniform(0.4, 0.6, (100_000, 12))
    values[54_321, 0] = 9
    history = history_of(["loss", *"abcdefghijk"], values)
    for step in range(0, 100_000, 10):
        history.add_epoch(step, step + 10, dict.fromkeys(history.steps, values[step, 1]))
    assert len(json.dumps(fit_frame(history, FINISHED, []))) < 200_000
    by_step = charts.curves({"": history})[0].lines[0].thinned(100)
    assert len(by_step.x) <= 102
    assert (by_step.x[by_step.y.argmax()], by_step.y.max()) == (54_322, 9)


@pytest.mark.parametrize(
    "values",
    [
        [],
        [1],
        [0, 0],
        [np.nan] * 2,
        [1, np.inf, -2],
        [1e-300, 1e300],
        [-1e308, 1e308],
        [5, 5 + 1e-15],
    ],
)
def test_any_numbers_give_a_valid_picture(values):
    svg = charts_svg(charts.curves({"": history_of(["loss"], values)}))
    paths = [path.get("d") for path in ElementTree.fromstring(svg).iterfind(".//{*}path")]
    assert all(re.fullmatch(r"[MLHVh\d., ]*", path) for path in paths)


def test_a_frame_has_the_progress_and_the_time_left(runs):
    running = Progress("running", 24, 96, 6, 24, 62.0, 186.0, background=False)
    markup = fit_frame(runs[0.1].history, running, [])["text/html"]
    assert "Running · epoch 6/24 · step 24/96 · 1 min 02 s · 3 min 06 s left" in markup
    assert "width:25.0%" in markup
    assert [duration(4.24), duration(7800)] == ["4.2 s", "2 h 10 min"]


@pytest.mark.parametrize("cost", [0.001, 0.3])
def test_drawing_takes_a_small_share_of_a_run_whatever_a_frame_costs(cost):
    now, frames = [0.0], []

    def frame():
        now[0] += cost
        frames.append(now[0])

    pacer = Pacer(lambda: now[0])
    while now[0] < 100:
        now[0] += 0.05
        pacer.draw(frame)
    assert 5 < len(frames) < 0.03 * 100 / cost


def test_curves_come_from_logs_and_checkpoints(tmp_path, matplotlib):
    model = Model(nf.Session("reference"))
    callbacks = [nf.CSVLog(tmp_path / "log.csv"), nf.Checkpoint(tmp_path)]
    history = model.fit(epochs=3, validation=model.validation, callbacks=callbacks).trainer.history
    figure = nf.plot_curves([tmp_path / "log.csv", str(tmp_path / "last.safetensors")])
    solid = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert solid["log"] == solid["last"] == pytest.approx(history["loss"])
    assert heights(nf.plot_curves(str(tmp_path / "log.csv")).axes[0])[1] == history["val_loss"]


@pytest.mark.parametrize("plot", ["plot_curves", "plot_gradients", "plot_histograms"])
def test_long_names_stay_in_the_figure_and_stay_apart(runs, plot, matplotlib):
    long = "a very long name of a run, " * 5
    figure = getattr(nf, plot)({f"{long}lr={lr} {long}": run for lr, run in runs.items()})
    figure.draw_without_rendering()
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    for box in (legend.get_window_extent() for legend in legends):
        assert 0 <= box.x0 < box.x1 <= figure.bbox.x1 and box.y0 >= 0
    labels = [text.get_text() for legend in legends for text in legend.get_texts()]
    assert any("01" in label for label in labels)
    assert min(ax.bbox.width for ax in figure.axes) > 150


@pytest.mark.parametrize(
    ("content", "images", "text"),
    [
        (np.ones((5, 7)), 1, ""),
        (np.ones((8, 8, 3), np.uint8), 1, ""),
        (np.full((2, 8, 8), np.nan), 2, "NaN"),
        (-np.ones((100, 3, 2, 2)), 64, "of 100"),
        ({"<a>": np.eye(2), "b": ["<i>", np.eye(2)]}, 2, "&lt;i&gt;"),
        (np.arange(3), 0, "[0 1 2]"),
    ],
)
def test_what_show_is_given_becomes_html(content, images, text, matplotlib):
    from nbflow.viz.plots.showing import as_html

    html = as_html(content)
    assert html.count("<img") == images and text in html and "<a>" not in html


def test_a_shown_figure_is_closed_and_its_images_keep_their_shades_on_a_dark_page(matplotlib):
    from matplotlib import pyplot

    from nbflow.viz.plots.showing import as_html

    assert "nbflow-themed" in as_html(pyplot.subplots()[1].plot([1, 2]))
    assert "nbflow-themed" not in as_html(pyplot.subplots()[1].imshow(np.eye(2)))
    assert pyplot.get_fignums() == []


def test_a_transparent_figure_stays_transparent():
    trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)
    figure = nf.plot_curves(trainer.fit(steps=5))
    figure.set_facecolor("none")
    assert Image.open(io.BytesIO(figure._repr_png_())).convert("RGBA").getpixel((0, 0))[3] == 0
