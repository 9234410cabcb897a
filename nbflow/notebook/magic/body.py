"""The Python of a cell, ready to run in the user's namespace one statement at a time."""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


class Body:
    """A cell's statements, in IPython's syntax, with lines that tracebacks and nodes can quote."""

    def __init__(self, shell: InteractiveShell, text: str) -> None:
        self._shell = shell
        # The magic's own line and the blank ones that IPython drops count, as they do on screen.
        skipped = 1 + text[: len(text) - len(text.lstrip())].count("\n")
        source = "\n" * skipped + shell.transform_cell(text)
        number = len(shell.history_manager.input_hist_raw) - 1 if shell.history_manager else 0
        self._file = shell.compile.cache(source, number, raw_code=source)
        self._tree = shell.transform_ast(shell.compile.ast_parse(source, self._file))
        symbols = symtable.symtable(source, self._file, "exec").get_symbols()
        self.assigned = sorted(symbol.get_name() for symbol in symbols if symbol.is_assigned())
        """The names that the text assigns."""
        self._silent = text.rstrip().endswith(";")
        self.result: Any = None
        """The value of the last statement, if that is an expression."""

    def run(self) -> Iterator[None]:
        """Run the statements, and yield after each. Their exceptions come through."""
        shell, statements = self._shell, self._tree.body
        build: Any = shell.compile  # it takes trees too
        for statement in statements:
            if statement is statements[-1] and isinstance(statement, ast.Expr) and not self._silent:
                code = build(ast.Expression(statement.value), self._file, "eval")
            else:
                code = build(ast.Module([statement], []), self._file, "exec")
            self.result = eval(code, shell.user_global_ns, shell.user_ns)
            yield
