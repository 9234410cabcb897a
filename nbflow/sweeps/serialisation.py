"""Pickling a trial function, with all that it refers to, to send it to a worker."""

from __future__ import annotations

import io
import linecache
import marshal
from types import CodeType
from typing import Any

import cloudpickle

from nbflow import ops
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Op, Value
from nbflow.runtime.session import Session


def pack(thing: Any, what: str) -> bytes:
    """Bytes for `pickle.loads`. `what` names the thing in an error."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(thing)
    except Exception as error:
        raise GraphError(f"{what} cannot be sent to another process: {error}") from None
    return file.getvalue()


def _public_op(name: str) -> Op:
    return getattr(ops, name)


def _code_with_source(code: bytes, lines: list[str]) -> CodeType:
    """Restore code with its source lines, so that errors on a worker can quote the cell."""
    restored = marshal.loads(code)
    linecache.cache[restored.co_filename] = 0, None, lines, restored.co_filename
    return restored


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Value | Session):
            raise GraphError(
                f"it refers to {thing!r}.\nTensors, models and optimisers belong to one process. "
                "Build them inside the trial, and pass classes, functions and arrays."
            )
        if isinstance(thing, CodeType):
            return _code_with_source, (marshal.dumps(thing), linecache.getlines(thing.co_filename))
        if isinstance(thing, Op):  # such as nf.tanh; ops are compared by identity
            for name in ops.__all__:
                if getattr(ops, name) is thing:
                    return _public_op, (name,)
        return super().reducer_override(thing)
