"""The state that a loop hands from one iteration to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.transforms import bodies

_T = TypeVar("_T")


class Carry:
    """A tree of tensors that keeps its structure, shapes and types through a loop."""

    def __init__(self, op: str, init: Any, peers: Sequence[Any] = ()) -> None:
        self._op, self._init = op, init
        self._given, self._structure = trees.flatten(init)
        self.start = [bodies.beside(leaf, [*self._given, *peers]) for leaf in self._given]
        """The leaves before the first iteration."""

    def parameters(self) -> list[Tensor]:
        """New stand-ins for the leaves."""
        return [bodies.parameter(x, x.label or "carry") for x in self.start]

    def tree(self, leaves: Sequence[Any]) -> Any:
        """Leaves in the structure that the user gave."""
        return trees.unflatten(self._structure, leaves)

    def following(self, returned: Any) -> list[Tensor]:
        """The leaves of what the body returned, checked against the start."""
        rule = f"{self._op} needs its body to return a carry with the"
        leaves = bodies.leaves_like(f"{rule} structure of init", self._init, returned)
        new = [bodies.adapted(leaf, x.dtype) for leaf, x in zip(leaves, self.start, strict=True)]
        bodies.require_shapes(f"{rule} shape of init", self.start, new)
        for number, (given, old) in enumerate(zip(self._given, self.start, strict=True)):
            plain = not isinstance(given, Tensor) and old.dtype.kind in "iu"
            if plain and new[number].dtype.kind == "f":
                self.start[number] = as_tensor(given, new[number].dtype)
                raise _PromotedError(self)
        bodies.require_dtypes(f"{rule} type of init", self.start, new)
        return new

    def settled(self, build: Callable[[], _T]) -> _T:
        """Call `build`, and again whenever a plain 0 in `init` turns out to be a float."""
        while True:
            try:
                return build()
            except _PromotedError as promoted:
                if promoted.args[0] is not self:
                    raise


class _PromotedError(Exception):
    """A leaf of the carry in `args[0]` has changed its type, so its body is out of date."""
