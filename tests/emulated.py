"""A pytest plugin for runs under an emulator, in which a child process takes seconds to start."""

from nbflow.viz.graph import layout


def pytest_configure():
    layout.TIME_LIMIT *= 20
