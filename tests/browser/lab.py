"""Real JupyterLab on loopback, driven by Playwright.

To look at a notebook: `python -m tests.browser.lab NOTEBOOK PICTURE.png [--run] [--dark]`.
"""

import argparse
import ast
import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

TIMEOUT = 180
KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
_KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
_SETTINGS = {
    # Otherwise cells outside the window are not rendered.
    "notebook-extension/tracker": {"windowingMode": "none", "scrollPastEnd": False},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class Notebook:
    """An open notebook. `page` is Playwright's."""

    def __init__(self, page, path):
        self.page, self.path = page, path
        self.wait_until_idle()

    def command(self, name, **arguments):
        """Run a JupyterLab command, and wait until it has finished."""
        self.page.evaluate(
            """([name, args]) => {
                window.finished = false;
                jupyterapp.commands.execute(name, args).finally(() => window.finished = true);
            }""",
            [name, arguments],
        )
        self.page.wait_for_function("window.finished")

    def wait_until_idle(self):
        self.page.wait_for_function(f"{_KERNEL}?.status === 'idle'")

    def run_all(self):
        """Run every cell, and fail if one raises that is not tagged `raises-exception`."""
        self.command("notebook:run-all-cells")
        self.wait_until_idle()
        for cell in self.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells"):
            if "raises-exception" not in cell["metadata"].get("tags", ()):
                errors = [output for output in cell.get("outputs", ()) if "ename" in output]
                assert not errors, "\n".join(errors[0]["traceback"])

    def evaluate(self, expression):
        """The value, in the notebook's kernel, of an expression whose repr is a Python literal."""
        reply = self.page.evaluate(
            f"""async value => (await {_KERNEL}.requestExecute(
                {{code: '', silent: true, user_expressions: {{value}}}}
            ).done).content.user_expressions.value""",
            f"repr(({expression}))",
        )
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return ast.literal_eval(ast.literal_eval(reply["data"]["text/plain"]))

    def wait_for(self, expression):
        """Wait until an expression is true in the kernel."""
        deadline = time.monotonic() + TIMEOUT
        while not self.evaluate(f"bool({expression})"):
            assert time.monotonic() < deadline, f"{expression} stayed false"
            self.page.wait_for_timeout(100)

    def output(self, number):
        """A locator for the outputs of the code cell `number`, counted from 0."""
        return self.page.locator(".jp-CodeCell").nth(number).locator(".jp-Cell-outputArea")

    def set_theme(self, theme):
        """Switch to "light" or "dark"."""
        name = f"JupyterLab {theme.title()}"
        self.command("apputils:change-theme", theme=name)
        self.page.wait_for_selector(f"body[data-jp-theme-name='{name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def save(self):
        """The notebook as JupyterLab writes it."""
        self.command("docmanager:save")
        return nbformat.read(self.path, as_version=4)

    def reload(self, save=True):
        """Load the page again. The kernel goes on, and may be busy."""
        if save:
            self.save()
        else:
            self.page.once("dialog", lambda leave: leave.accept())
        self.page.reload()
        self.page.wait_for_function(f"{_KERNEL}?.connectionStatus === 'connected'")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def reopen(self):
        """Save, end the kernel, and open the notebook again with a new one. It is trusted."""
        self.save()
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        self.page.reload()
        self.wait_until_idle()
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def run_cell(self, number, source=None):
        """Run one cell, with a new text if one is given, and do not wait for it."""
        self.page.evaluate(
            """([number, source]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = number;
                if (source) notebook.activeCell.model.sharedModel.setSource(source);
                jupyterapp.commands.execute("notebook:run-cell");
            }""",
            [number, source],
        )

    def screenshot(self, path, cell=None):
        """A picture of the whole notebook, or of the outputs of one code cell."""
        before = self.page.viewport_size
        height = self.page.locator(".jp-Notebook .jp-WindowedPanel-viewport").bounding_box()[
            "height"
        ]
        self.page.set_viewport_size({"width": before["width"], "height": int(height) + 170})
        self.page.wait_for_timeout(500)
        (self.page if cell is None else self.output(cell)).screenshot(path=path)
        self.page.set_viewport_size(before)


class Lab:
    """A server and a browser. `folder` is where its notebooks and kernels work."""

    def __init__(self, folder, url, token, browser):
        self.folder, self.url, self.token, self.browser = folder, url, token, browser
        self.notebooks, self._numbers = [], itertools.count(1)

    def open(self, *cells, width=1100):
        """A new notebook with these code cells, not yet run."""
        notebook = nbformat.v4.new_notebook(metadata={"kernelspec": KERNELSPEC})
        notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        return self.open_saved(notebook, width=width)

    def open_saved(self, notebook, name=None, width=1100):
        """A copy of a saved notebook, opened untrusted, as in a fresh clone."""
        number = next(self._numbers)
        path = self.folder / (name or f"notebook{number}.ipynb")
        # A new field changes the signature by which Jupyter knows a notebook that it has saved.
        metadata = {**notebook.metadata, "copy": number}
        nbformat.write(nbformat.from_dict({**notebook, "metadata": metadata}), path)
        page = self.browser.new_page(viewport={"width": width, "height": 900})
        page.set_default_timeout(TIMEOUT * 1000)
        page.goto(f"{self.url}lab/workspaces/w{number}/tree/{path.name}?token={self.token}")
        opened = Notebook(page, path)
        self.notebooks.append(opened)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        return opened

    def close_notebooks(self):
        while self.notebooks:
            page = self.notebooks.pop().page
            page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
            page.close()
        shutil.rmtree(self.folder.parent / "settings/@jupyterlab/apputils-extension")
        _write_settings(self.folder.parent)


@contextlib.contextmanager
def running_lab(home):
    """A `Lab` that keeps all its files under `home`."""
    folder, token = home / "work", secrets.token_hex()
    folder.mkdir()
    _write_settings(home)
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    }
    environment = os.environ | {name: str(home / place) for name, place in places.items()}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        "--port=0",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (
        (home / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                yield Lab(folder, _url(server, home), token, browser)
        finally:
            server.terminate()


def _write_settings(home):
    for plugin, settings in _SETTINGS.items():
        path = home / f"settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))


def _url(server, home):
    deadline = time.monotonic() + TIMEOUT
    while "is running at" not in (log := (home / "server.log").read_text()):
        assert server.poll() is None and time.monotonic() < deadline, log
        time.sleep(0.2)
    return json.loads((home / f"runtime/jpserver-{server.pid}.json").read_text())["url"]


def main():
    parser = argparse.ArgumentParser(description="Take a picture of a notebook in JupyterLab.")
    parser.add_argument("notebook", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--run", action="store_true", help="run it; otherwise it is untrusted")
    parser.add_argument("--dark", action="store_true", help="use the dark theme")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, running_lab(Path(home)) as lab:
        saved = nbformat.read(arguments.notebook, as_version=4)
        notebook = lab.open_saved(saved, arguments.notebook.name)
        if arguments.dark:
            notebook.set_theme("dark")
        if arguments.run:
            notebook.run_all()
        notebook.screenshot(arguments.picture)


if __name__ == "__main__":
    main()
