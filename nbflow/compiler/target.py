"""`Target`: the questions that the compiler asks of a back end, with the plainest answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nbflow.compiler.memory.attention import by_blocks
from nbflow.compiler.tasks import Launch, Task
from nbflow.compiler.winograd import by_winograd
from nbflow.ir.graph import Node, Value

Placer = Callable[[Node], str]
"""Names the device of a node."""


class Target:
    """What the compiler needs to know about a kind of device. Methods are in the order of use."""

    compiled = True
    """If not, the graph is left as it is, and every node is one `HostCall`."""

    spare_bytes = 0
    """How much memory may hold values that `forward_late` could compute again."""

    slack = 0
    """See `plan_memory`."""

    in_place_from = 1 << 17
    """Elements. A smaller update stays in the cache until it is copied into its variable."""
    borrows_from: float = math.inf
    """The bytes from which kernels read a feed in the caller's array, and not in a copy."""

    longest_segment = 2 * 10**10
    """The most work in one segment. An interrupt has to wait for a segment to end."""

    def implements(self, node: Node) -> Sequence[Value] | None:
        """The outputs of a composite, scatter or host op, if the device has a better way to them.

        This is where a library claims an op, by building on `LibraryFunction.of`.
        """
        return by_blocks(node) or by_winograd(node)

    def split_product(self, launch: Launch) -> Sequence[Task]:
        """A fused kernel, with its product apart if that is faster, as in a library call."""
        return [launch]

    def in_commit(self, launch: Launch) -> Sequence[Launch]:
        """Launches that update variables in place as `launch` does, if the back end can."""
        return []

    def refine(self, task: Task) -> Sequence[Task]:
        """Tasks with the same effect that suit the device better. See `kernels/splitting.py`."""
        return [task]
