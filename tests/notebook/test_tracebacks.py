"""Tracebacks end at the user's line."""

import pytest

import nbflow as nf

BAD = "def build():\n    return nf.ones((2, 3)) @ nf.ones((4, 2))\nz = build()"


@pytest.mark.parametrize("magic", ["", "%%nbflow\n"])
def test_only_the_users_frames_are_shown(shell, magic):
    text = shell.run(magic + BAD, fails=nf.ShapeError).stdout
    assert "z = build()" in text
    assert "in build()" in text
    assert "File " not in text
    assert "run_cell_magic" not in text


def test_the_switch_and_tb_show_every_frame(shell):
    shell.run(BAD, fails=nf.ShapeError)
    assert "products.py" in shell.run("%tb").stdout
    shell.run("%nbflow_traceback full")
    assert "products.py" in shell.run(BAD, fails=nf.ShapeError).stdout
    shell.run("%nbflow_traceback short")
    assert "products.py" not in shell.run(BAD, fails=nf.ShapeError).stdout
    assert "full" in shell.run("%nbflow_traceback on", fails=Exception).stderr


@pytest.mark.parametrize("magic", ["", "%%nbflow\n"])
def test_another_librarys_frames_stay(shell, magic):
    text = shell.run(magic + "import json\njson.loads('{')", fails=ValueError).stdout
    assert "decoder.py" in text
    assert "magics.py" not in text


def test_the_users_function_shows_when_nbflow_calls_it(shell):
    cell = "def layer(x):\n    return 1 / 0\nnf.nn.Sequential(layer)(nf.ones(3))"
    text = shell.run(cell, fails=ZeroDivisionError).stdout
    assert "return 1 / 0" in text
    assert "module.py" not in text


def test_a_syntax_error_points_at_its_line(shell):
    text = shell.run("%%nbflow\na = 1\nb = (a +* 2)", fails=SyntaxError).stdout
    assert "line 3" in text
    assert "body.py" not in text


def test_a_plain_cells_syntax_error_has_no_frames(shell):
    assert "Traceback" not in shell.run("b = (1 +* 2)", fails=SyntaxError).stdout


def test_a_failed_fit_shows_its_first_bad_node_once(shell):
    shell.run("x = nf.placeholder(('n',))\nloss = nf.sum(nf.log(x - 5) * nf.variable(1.0))")
    fit = "nf.Trainer(loss, nf.optim.SGD(0.1)).fit({x: np.ones(4)}, epochs=1)"
    outputs = shell.run(fit, fails=nf.NonFiniteError).outputs
    marked = [o for o in outputs if "first NaN or infinity" in o.data.get("text/html", "")]
    assert len(marked) == 1


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("from nbflow.nn import Linear", "Write nn.Dense("),
        ("import nbflow.nn.functional as F", "Ops are functions of nf"),
        ("from nbflow.utils.data import DataLoader", "Give Trainer.fit the arrays"),
        ("from nbflow import layers", "are in nf.nn"),
    ],
)
def test_an_import_of_another_librarys_name_gets_its_remedy(shell, line, remedy):
    assert remedy in shell.run(line, fails=ImportError).stdout
