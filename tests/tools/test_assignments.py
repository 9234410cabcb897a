"""Real nbgrader releases and grades the assignments."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from nbflow.tools.command import main
from nbflow.tools.lessons import assignments

# For each assignment: a part of the solution, a mistake in its place, and the test that it fails.
# One copy holds them all, so each has a test of its own.
MISTAKES = {
    "hw1_gradients": [
        ("g * y * (1 - y)", "g * nf.exp(-x) / (1 + nf.exp(-x)) ** 2", "sigmoid"),
        ("nf.sum(g, axis=0)", "nf.mean(g, axis=0)", "affine"),
        ("logits - nf.max(logits, axis=1, keepdims=True)", "logits", "cross-entropy"),
        ("g - through_mean - through_variance", "g - through_mean", "normalise"),
        ("nf.where(nf.abs(x) <= 1, g, 0.0)", "g", "binarise"),
    ],
    "hw2_debugging": [
        ("rows - train.mean(axis=0)", "rows - rows.mean(axis=0)", "standardise"),
        ("nf.log_softmax(logits, axis=1)", "nf.log(nf.softmax(logits))", "losses"),
        ("x + self.down(nf.relu(self.up(x)))", "self.down(nf.relu(self.up(x)))", "block"),
        ("(2 / inputs) ** 0.5", "(1 / inputs) ** 0.5", "initial-std"),
    ],
    "hw3_attention": [
        ("/ q.shape[-1] ** 0.5", "/ q.shape[-1]", "weights"),
        ("scores, -np.inf)", "scores, 0.0)", "masking"),
        ("np.tril(", "np.triu(", "mask"),
        (
            "nf.reshape(nf.swapaxes(x, 1, 2), (batch, time, heads * depth))",
            "nf.reshape(x, (batch, time, heads * depth))",
            "heads",
        ),
    ],
}
CONFIG = """
c.CourseDirectory.course_id = "course"
c.CourseDirectory.source_directory = "assignments"
c.Execute.timeout = 300
"""


def sources(path):
    return ["".join(cell["source"]) for cell in json.loads(path.read_text("utf-8"))["cells"]]


def hand_in(course, student, assignment, mistakes):
    """Fill the answers into the copy that students get, which has no hidden tests."""
    name = assignment.parent.name
    notebook = json.loads((course / "handout/assignments" / name / assignment.name).read_bytes())
    for cell, source in zip(notebook["cells"], sources(assignment), strict=True):
        if cell["metadata"].get("nbgrader", {}).get("solution"):
            cell["source"] = source
    text = json.dumps(notebook)
    for right, wrong, _ in mistakes:
        assert text.count(right) == 1, right
        text = text.replace(right, wrong)
    folder = course / "submitted" / student / name
    folder.mkdir(parents=True)
    (folder / assignment.name).write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("assignment", assignments(), ids=lambda path: path.stem)
def test_the_solution_gets_full_marks_and_mistakes_lose_theirs(assignment, tmp_path, monkeypatch):
    api = pytest.importorskip("nbgrader.api")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), os.pathsep)  # nbgrader calls alembic
    name = assignment.parent.name
    shutil.copytree(assignment.parent, tmp_path / "assignments" / name)
    (tmp_path / "nbgrader_config.py").write_text(CONFIG)
    main(["lessons", str(tmp_path / "handout"), "--student"])
    hand_in(tmp_path, "right", assignment, [])
    hand_in(tmp_path, "wrong", assignment, MISTAKES[name])
    for command in ("generate_assignment", "autograde"):
        subprocess.run([sys.executable, "-m", "nbgrader", command, name], cwd=tmp_path, check=True)

    ours, theirs = (
        tmp_path / d / name / assignment.name for d in ("handout/assignments", "release")
    )
    assert sources(ours) == sources(theirs)

    def errors(student):
        graded = json.loads(
            (tmp_path / "autograded" / student / name / assignment.name).read_bytes()
        )
        return {
            cell["metadata"]["nbgrader"]["grade_id"]: output["ename"]
            for cell in graded["cells"]
            for output in cell.get("outputs", ())
            if "ename" in output
        }

    failing = {f"{test}-test" for *_, test in MISTAKES[name]}
    assert errors("right") == {}
    assert failing <= {cell for cell, error in errors("wrong").items() if error == "CheckError"}
    with api.Gradebook(f"sqlite:///{tmp_path / 'gradebook.db'}") as book:
        right = book.find_submission(name, "right")
        assert right.score == right.max_score == 20
        grades = book.find_submission(name, "wrong").notebooks[0].grades
        assert failing <= {g.name for g in grades if g.max_score and not g.score}
