"""The Python of a cell, ready to run in the user's namespace one statement at a time."""

from __future__ import annotations

import ast
import dis
import inspect
import symtable
from collections.abc import Callable
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


class Body:
    """A cell's statements, in IPython's syntax, with lines that tracebacks and nodes can quote."""

    def __init__(self, shell: InteractiveShell, text: str) -> None:
        self._shell, self.text = shell, text.strip()
        # The magic's own line and the blank ones that IPython drops count, as they do on screen.
        skipped = 1 + text[: len(text) - len(text.lstrip())].count("\n")
        source = "\n" * skipped + shell.transform_cell(text)
        self.number = len(shell.history_manager.input_hist_raw) - 1 if shell.history_manager else 0
        """As in `In[3]`."""
        self._file = shell.compile.cache(source, self.number, raw_code=source)
        statements = shell.transform_ast(shell.compile.ast_parse(source, self._file)).body
        self._codes = [self._compiled(each, each is statements[-1]) for each in statements]
        symbols = symtable.symtable(source, self._file, "exec").get_symbols()
        self.assigned = sorted(symbol.get_name() for symbol in symbols if symbol.is_assigned())
        """The names that the text assigns."""
        self.result: Any = None
        """The value of the last statement, if that is an expression."""

    @property
    def awaits(self) -> bool:
        """Whether it has an `await` outside any function."""
        return any(code.co_flags & inspect.CO_COROUTINE for code in self._codes)

    def inputs(self) -> dict[str, Any]:
        """What the statements read from the namespace before they assign it, by name."""
        first: dict[str, str] = {}
        for code in self._codes:
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("LOAD_NAME", "STORE_NAME"):
                    first.setdefault(instruction.argval, instruction.opname)
        namespace = self._shell.user_ns
        return {name: namespace.get(name) for name, use in first.items() if use == "LOAD_NAME"}

    async def run(self, after_each: Callable[[], None]) -> None:
        """Run the statements. Their exceptions come through."""
        for code in self._codes:
            self.result = eval(code, self._shell.user_global_ns, self._shell.user_ns)
            if code.co_flags & inspect.CO_COROUTINE:
                self.result = await self.result
            after_each()

    def _compiled(self, statement: ast.stmt, last: bool) -> CodeType:
        build: Any = self._shell.compile  # it takes trees too
        with build.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            if last and isinstance(statement, ast.Expr) and not self.text.endswith(";"):
                return build(ast.Expression(statement.value), self._file, "eval")
            return build(ast.Module([statement], []), self._file, "exec")
