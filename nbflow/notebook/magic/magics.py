"""`%%nbflow`: running a cell as a transaction that replaces the cell's earlier run."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

from nbflow.ir import origin
from nbflow.ir.graph import Value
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


@magics_class
class CellMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._cells: list[Cell] = []
        """The runs that have not been replaced."""

    @no_var_expand
    @cell_magic
    def nbflow(self, line: str, text: str) -> None:
        flags = flag_parser.parse(line)
        if flags.help:
            print(flag_parser.HELP)
            return
        body = Body(self.shell, text)
        if flags.backend:
            default_session().configure(backend=flags.backend)
        cell = Cell(flags.name, body.assigned)
        namespace = self.shell.user_ns
        before = dict(namespace)
        earlier = self._earlier_run(cell)
        keeper = Keeper(earlier, cell, default_session()) if flags.keep and earlier else None
        try:
            self._run(body, cell, flags, keeper)
            bindings = _changes(before, namespace)
            for value, name in bound(bindings, Value).items():
                if cell.built(value):
                    value.label = value.label or name
            show = cell_output(flags, bindings, body.result, self.shell)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and _has_trained(cell):
                self._accept(cell, keeper)  # so that the training can be resumed
            else:
                _restore(namespace, before)
                default_session().retire(cell.run)
            raise
        self._accept(cell, keeper)
        if flags.keep and not keeper:
            print("Nothing to keep: this is the cell's first run.")
        show()

    nbflow.__doc__ = flag_parser.HELP

    def _run(self, body: Body, cell: Cell, flags: Namespace, keeper: Keeper | None) -> None:
        namespace = self.shell.user_ns
        placement = device(flags.device) if flags.device else nullcontext()
        with origin.within(cell=cell.run), seeds.derived(cell.run.name), placement:
            before = dict(namespace)
            for _ in body.run():
                cell.note(_changes(before, namespace))
                if keeper:
                    keeper.carry_over()

    def _earlier_run(self, cell: Cell) -> Cell | None:
        likest = max(reversed(self._cells), key=cell.likeness, default=None)
        return likest if likest and cell.likeness(likest) >= 0.5 else None

    def _accept(self, cell: Cell, keeper: Keeper | None) -> None:
        if earlier := self._earlier_run(cell):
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
    return any(count in session.state.buffers for count in counts)
