"""A site file with a ledger of its own, and other processes that live under it."""

import ast
import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path

import nbflow as nf

_SERVE = """
import sys, numpy as np, nbflow as nf
def megabytes(n): return np.ones(n << 18, np.float32)
for line in sys.stdin:
    answer = None
    try:
        exec(eval(line))
    except nf.OutOfMemoryError as error:
        answer = str(error)
    print(repr(answer), flush=True)
"""


class Process:
    """Runs code that it is sent, and replies with its `answer` or its out-of-memory message."""

    def __init__(self, environment):
        self.popen = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(nf.__file__).parents[1],
            env={**os.environ, **environment},
        )

    def send(self, code):
        print(repr(code), file=self.popen.stdin, flush=True)

    def reply(self):
        line = self.popen.stdout.readline()
        assert line, "the process has ended; see its stderr"
        return ast.literal_eval(line)

    def run(self, code):
        self.send(code)
        return self.reply()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


@contextlib.contextmanager
def site(folder, monkeypatch, settings):
    """Put `settings` in force, and yield a function that starts a `Process`."""
    gc.collect()  # the sessions of earlier tests would count
    for session in [each for each in gc.get_objects() if type(each) is nf.Session]:
        if not session.closed:
            session.release()
    (folder / "site.toml").write_text(f"ledger = '{folder}'\n{settings}", "utf-8")
    monkeypatch.setenv("NBFLOW_SITE", str(folder / "site.toml"))
    monkeypatch.setenv("JUPYTERHUB_USER", "ada")
    with contextlib.ExitStack() as stack:

        def start(**environment):
            process = Process(environment)
            stack.enter_context(process.popen)
            stack.callback(process.kill)
            return process

        yield start
