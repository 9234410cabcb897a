"""`%%nbflow`: running a cell as a transaction that replaces the cell's earlier run."""

from __future__ import annotations

import ast
import warnings
from argparse import Namespace
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

from nbflow.ir import origin
from nbflow.ir.graph import Value
from nbflow.notebook import page
from nbflow.notebook.magic import flags as flag_parser
from nbflow.notebook.magic.body import Body
from nbflow.notebook.magic.cell_output import cell_output
from nbflow.notebook.magic.cells import Cell
from nbflow.notebook.magic.keeping import Keeper
from nbflow.ops.core import seeds
from nbflow.ops.core.scopes import device
from nbflow.runtime.session import default_session
from nbflow.viz.graph.outline.names import bound

_UNBOUND = object()
_CALL = "get_ipython().run_cell_magic('nbflow', "
_AWAITED_CALL = "await get_ipython().magics_manager.registry['CellMagics'].run_awaited("


@magics_class
class CellMagics(Magics):
    """The `%%nbflow` magic, and its memory of the cells that have run."""

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._cells: list[Cell] = []
        """The runs that have not been replaced."""

    @no_var_expand
    @cell_magic
    def nbflow(self, line: str, text: str) -> None:
        body = Body(self.shell, text)
        if body.awaits:
            raise UsageError("A body with await needs %%nbflow as the first line of its cell.")
        with suppress(StopIteration):  # nothing in it waits, so it ends at its first step
            self._run_cell(line, body).send(None)

    nbflow.__doc__ = flag_parser.HELP

    async def run_awaited(self, line: str, text: str) -> None:
        """The magic for a body with a top-level `await`, on the kernel's own event loop."""
        await self._run_cell(line, Body(self.shell, text))

    async def _run_cell(self, line: str, body: Body) -> None:
        flags = flag_parser.parse(line, body.number)
        if flags.help:
            print(flag_parser.HELP)
            return
        session, namespace = default_session(), self.shell.user_ns
        asked = {"backend": flags.backend, "precision": flags.precision}
        old: dict[str, Any] = {"backend": session.setup.requested, "precision": session.precision}
        if changes := {name: value for name, value in asked.items() if value}:
            with warnings.catch_warnings(record=True) as told:  # they would point into IPython
                session.configure(**changes)
            for each in told:
                warnings.warn_explicit(each.message, each.category, f"Cell In[{body.number}]", 1)
        cell, before = Cell(flags.name, body, page.cell_id()), dict(namespace)
        earlier = self._earlier_run(cell, flags)
        keeper = Keeper(earlier, cell, session) if flags.keep and earlier else None
        try:
            await self._run_body(body, cell, flags, keeper)
            bindings = _changes(before, namespace)
            for value, name in bound(bindings, Value):
                if cell.built(value):
                    value.label = value.label or name
            show = cell_output(flags, bindings, body.result, self.shell)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and _has_trained(cell):
                self._accept(cell, flags, keeper)  # so that the training can be resumed
            else:
                _restore(namespace, before)
                default_session().retire(cell.run)
                if changes and not session.closed:
                    session.configure(**{name: old[name] for name in changes})
            raise
        self._accept(cell, flags, keeper)
        if flags.keep and not keeper:
            print("Nothing to keep: this is the cell's first run.")
        show()

    async def _run_body(
        self, body: Body, cell: Cell, flags: Namespace, keeper: Keeper | None
    ) -> None:
        def take_in() -> None:
            cell.note(_changes(before, self.shell.user_ns))
            if keeper:
                keeper.carry_over()

        before = dict(self.shell.user_ns)
        placement = device(flags.device) if flags.device else nullcontext()
        with origin.within(cell=cell.run), seeds.derived(cell.stream), placement:
            await body.run(take_in)

    def _earlier_run(self, cell: Cell, flags: Namespace) -> Cell | None:
        likeness = partial(cell.likeness, keep=flags.keep)
        likest = max(reversed(self._cells), key=likeness, default=None)
        return likest if likest and likeness(likest) >= 0.5 else None

    def _accept(self, cell: Cell, flags: Namespace, keeper: Keeper | None) -> None:
        if earlier := self._earlier_run(cell, flags):
            self._cells.remove(earlier)
            earlier.run.replaced = True
            default_session().retire(earlier.run)
        if cell.name or cell.names:
            self._cells.append(cell)
        cell.builds_on.clear()
        if keeper:
            print(keeper.finish())


def install(shell: InteractiveShell) -> None:
    """Register the magic. Loading the extension again keeps its memory of earlier runs."""
    if shell.find_cell_magic("nbflow") is None:
        shell.register_magics(CellMagics)
        shell.input_transformers_cleanup.append(_with_a_body)
        shell.input_transformers_post.append(partial(_awaited, shell))


def _awaited(shell: InteractiveShell, lines: list[str]) -> list[str]:
    """Turn the call of the magic into an `await` if its body has one. IPython does the rest."""
    if len(lines) == 1 and lines[0].startswith(_CALL):
        arguments = lines[0].removeprefix(_CALL)
        with suppress(SyntaxError, ValueError):  # the magic reports it, with its line
            _, text = ast.literal_eval(f"({arguments}")
            if shell.should_run_async(text, transformed_cell=shell.transform_cell(text)):
                return [_AWAITED_CALL + arguments]
    return lines


def _with_a_body(lines: list[str]) -> list[str]:
    """Add a body to a bare `%%nbflow --help`, which IPython would refuse."""
    alone = len(lines) == 1 and lines[0].split()[:1] == ["%%nbflow"]
    return [*lines, "pass\n"] if alone else lines


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in list(now.items()) if before.get(name, _UNBOUND) is not x}


def _restore(namespace: dict[str, Any], before: Mapping[str, Any]) -> None:
    for name in namespace.keys() - before.keys():
        del namespace[name]
    namespace.update(before)


def _has_trained(cell: Cell) -> bool:
    counts = [optimizer.count for optimizer in cell.optimizers.values()]
    session = default_session()
    return any(count in session.state for count in counts)
