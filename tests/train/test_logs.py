"""CSV and TensorBoard logs, and `Show`."""

import pytest

import nbflow as nf
from nbflow.train.monitoring.events import Watcher, watching
from nbflow.train.monitoring.log_files import read_history
from tests.train.models import AtStep, Model, interrupt


def model(**options):
    return Model(nf.Session("reference"), **options)


def go_back_and_finish(log, folder):
    """The log runs ahead of the checkpoint that the fit goes on from."""
    save = AtStep(5, lambda trainer: nf.save(folder / "early", trainer))
    with pytest.raises(KeyboardInterrupt):
        model().fit(epochs=4, callbacks=[log(), save, AtStep(13, interrupt)])
    again = model()
    nf.load(folder / "early", again.trainer)
    again.trainer.resume(again.data, callbacks=[log()])
    return again.fit(validation=again.validation, callbacks=[log()]).trainer


def test_a_csv_log_and_a_checkpoint_hold_each_epoch_once(tmp_path):
    trainer = go_back_and_finish(lambda: nf.CSVLog(tmp_path / "log.csv"), tmp_path)
    logged = read_history(tmp_path / "log.csv")
    assert logged.epoch_ends == [4, 8, 12, 16, 20]
    assert str(dict(logged)) == str(dict(trainer.history))  # as text, since it holds NaN
    assert sorted(path.name for path in tmp_path.iterdir()) == ["early", "log.csv"]
    assert read_history(tmp_path / "early").steps["loss"] == trainer.history.steps["loss"][:5]


def test_tensorboard_reads_each_epoch_once(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = tmp_path / "board"
    history = go_back_and_finish(lambda: nf.TensorBoardLog(folder), tmp_path).history
    assert len(list(folder.iterdir())) == 1
    model(width=3).fit(callbacks=[nf.TensorBoardLog(folder)])
    events = reading.EventAccumulator(str(folder / "earlier-1")).Reload()
    assert [point.step for point in events.Scalars("loss")] == history.epoch_ends
    assert [point.value for point in events.Scalars("loss")] == pytest.approx(history["loss"])
    assert [point.step for point in events.Scalars("val_accuracy")] == [20]


def test_another_file_is_never_written_over(tmp_path):
    (path := tmp_path / "log.csv").write_text("my notes")
    for epochs in (2, 1):
        model().fit(epochs=epochs, callbacks=[nf.CSVLog(path)])
    assert (tmp_path / "log.1.csv").read_text() == "my notes"
    assert [len(read_history(p)["loss"]) for p in (tmp_path / "log.2.csv", path)] == [2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch;step;loss\n1;4;0,5", "loss is '0,5'"),
        ("My run\nepoch,loss", "Line 1 should be a header"),
        ("epoch,step,loss\n1,4,high\n2,8,1", "In line 2 of .*, loss is 'high'"),
        ("epoch,step,loss\n1,4", "has 2 cells, not 3"),
        ("epoch,step,loss\n1,4,1\n1,4,1", "In line 3 of .*, the step is not"),
    ],
)
def test_a_log_that_cannot_be_read_says_where(tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(nf.FormatError, match=message):
        read_history(tmp_path / "log.csv")


def test_a_log_that_a_spreadsheet_has_saved(tmp_path):
    (tmp_path / "log.csv").write_bytes(
        b"\xef\xbb\xbfEpoch;loss;note\r\n1;0.5;ok\r\n2;0.25;\r\n;;\r\n"
    )
    assert read_history(tmp_path / "log.csv") == {"loss": [0.5, 0.25]}


def test_show_reaches_the_display_every_few_epochs():
    shown = []

    class Display(Watcher):
        def show(self, key, content):
            shown.append(content)

    with watching(Display):
        model().fit(epochs=5, callbacks=[nf.Show(lambda trainer: trainer.step, every_epochs=2)])
    assert shown == [8, 16]
