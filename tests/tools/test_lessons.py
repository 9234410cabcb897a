"""The lessons as files, and the command that copies them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nbflow.tools.command import main
from nbflow.tools.lessons import assignments, lessons


@pytest.mark.parametrize("lesson", lessons(), ids=lambda path: path.stem)
def test_a_lesson_is_small_and_saved_as_one_whole_run(lesson):
    assert lesson.stat().st_size < 1_000_000
    notebook = json.loads(lesson.read_text("utf-8"))
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any(cell["outputs"] for cell in code)
    assert "widgets" not in notebook["metadata"]


def test_copying_again_restores_what_is_missing_and_keeps_edits(tmp_path, capsys):
    folder = tmp_path / "my course" / "week 1"
    first = folder / lessons()[0].name
    assert main(["lessons", str(folder)]) == 0
    names = [path.name for path in lessons()]
    assert sorted(path.name for path in folder.iterdir()) == [*names, "assignments"]
    copies = sorted(folder.glob("assignments/*/*"))
    assert [p.read_bytes() for p in copies] == [p.read_bytes() for p in assignments()] != []
    first.write_text("my answers")
    assert main(["lessons", str(folder)]) == 0
    assert first.read_text() == "my answers"
    assert f"kept    {first}" in capsys.readouterr().out
    first.unlink()
    main(["lessons", str(folder)])
    assert first.read_bytes() == lessons()[0].read_bytes()


def texts(path):
    return ["".join(cell["source"]) for cell in json.loads(path.read_text("utf-8"))["cells"]]


def test_a_student_gets_the_exercises_without_their_solutions(tmp_path):
    assert main(["lessons", str(tmp_path), "--student"]) == 0
    for lesson in lessons():
        whole, given = texts(lesson), texts(tmp_path / lesson.name)
        assert not re.search(r"(#|\*\*) ?Solution", "".join(given)), "tag its cells `solution`"
        assert "".join(given).count("Exercise") == "".join(whole).count("Exercise")
        assert set(given) <= set(whole)
    for assignment in assignments():
        given = "\n".join(texts(tmp_path.joinpath(*assignment.parts[-3:])))
        whole = "\n".join(texts(assignment))
        secrets = re.findall(r"### BEGIN [A-Z ]+\n(.*?)\n *### END", whole, re.DOTALL)
        assert len(secrets) > 8
        assert [secret for secret in secrets if secret in given] == []
        assert given.count("raise NotImplementedError()") == whole.count("BEGIN SOLUTION")
        assert "YOUR ANSWER HERE" in given and "HIDDEN" not in given


def test_solutions_left_in_a_folder_for_students_are_pointed_out(tmp_path, capsys):
    main(["lessons", str(tmp_path)])
    main(["lessons", str(tmp_path), "--student"])
    assert f"{assignments()[0].name} (it HAS THE SOLUTIONS" in capsys.readouterr().out


def test_a_file_in_place_of_the_folder_is_explained(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        main(["lessons", str(tmp_path / "notes")])
    assert "cannot copy the lessons" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.slow
def test_make_demo_writes_html_and_leaves_the_lesson_alone(tmp_path):
    pytest.importorskip("nbconvert")
    shutil.copy(Path(__file__).parents[2] / "Makefile", tmp_path)
    main(["lessons", str(tmp_path / "notebooks")])
    environment = ["--assume-old=.venv/.lab", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(["make", "demo", *environment], cwd=tmp_path, check=True)
    assert "held-out digits: True" in (tmp_path / "build/00_quickstart.html").read_text("utf-8")
    assert (tmp_path / "notebooks" / lessons()[0].name).read_bytes() == lessons()[0].read_bytes()
