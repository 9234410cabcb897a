"""`Padding`: feeds on their way into a padded plan, and fetches on their way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.compiler.padding.bounds import PaddedStep
from nbflow.compiler.padding.masks import corner, with_zeros_to
from nbflow.compiler.sizes import Sizes
from nbflow.ir import dims
from nbflow.ir.graph import Value
from nbflow.ir.types import INT64, Array
from nbflow.runtime.feeds.foreign import on_host
from nbflow.runtime.memory.variables import VariableBuffer
from nbflow.runtime.memory.workspace import Staged, Unchanging


class Padding:
    """Runs the true `sizes` of a step at `bounds`."""

    def __init__(self, step: PaddedStep, sizes: Sizes, bounds: Sizes) -> None:
        self.step, self.sizes, self.bounds = step, sizes, bounds
        self.full = bounds.items() <= sizes.items()
        """Whether there is nothing to pad, as in a full batch."""
        self._true_sizes = np.array(step.true_sizes(sizes), INT64).view(Unchanging)
        self._feeds = _shapes(step.graph.feeds[:-1], bounds)
        self._fetches = _shapes(step.graph.fetches, sizes)

    def padded(self, feeds: Staged) -> list[Any]:
        """The feeds, with zeros up to the bounds, and then the true sizes."""
        return [*(feeds if self.full else map(_padded, feeds, self._feeds)), self._true_sizes]

    def waste(self) -> float:
        """The time that a run spends on padding, over that of a compilation."""
        return self.step.waste({name: self.sizes[name] for name in self.bounds}, self.bounds)

    def trimmed(self, fetches: Sequence[Array]) -> list[Array]:
        """The true part of each fetch."""
        return [
            array if array.shape == shape else array[corner(shape)].copy()
            for array, shape in zip(fetches, self._fetches, strict=True)
        ]


def _padded(data: Array | VariableBuffer, shape: tuple[int, ...]) -> Array | VariableBuffer:
    array = data.array if isinstance(data, VariableBuffer) else data
    return data if array.shape == shape else with_zeros_to(on_host(array), shape)


def _shapes(values: Sequence[Value], sizes: Sizes) -> list[tuple[int, ...]]:
    return [tuple([int(dims.substitute(dim, sizes)) for dim in x.shape]) for x in values]
