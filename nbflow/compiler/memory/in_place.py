"""Writing a large variable's update in place, instead of into the arena and then copying it.

The kernel moves into the commit, so it runs after every check and only if all have passed. If it
has checks of its own, as a trainer's updates do, a pass that stores nothing makes them first.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Access, Kernel, store
from nbflow.compiler.kernels.loops import normalise
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Commit, Launch, Task
from nbflow.ir.index import ZERO
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import FLOAT32


def update_in_place(
    tasks: list[Task],
    commits: Sequence[Commit],
    fetches: Iterable[Buffer],
    targets: Mapping[str, Target],
) -> list[Task]:
    """`tasks`, without the kernels that this adds to `commits`."""
    users = Counter(
        [*fetches, *(b for task in [*tasks, *commits] for b in task.reads + task.writes)]
    )
    committed = {variable for commit in commits for variable in commit.targets}
    staged = {c.device: dict(zip(c.sources, c.targets, strict=True)) for c in commits}
    commit_of = {commit.device: commit for commit in commits}
    rest: list[Task] = []
    for task in tasks:
        variables = staged.get(task.device, {})
        only_staged = all(buffer in variables and users[buffer] == 2 for buffer in task.writes)
        if isinstance(task, Launch) and only_staged and _pays(task, targets[task.device]):
            kernel = _writing(task.kernel, variables)
            parts = targets[task.device].in_commit(dataclasses.replace(task, kernel=kernel))
            if parts and _is_safe(kernel, committed):
                commit = commit_of[task.device]
                for buffer in task.writes:
                    at = commit.sources.index(buffer)
                    del commit.sources[at], commit.targets[at]
                commit.kernels += [part.kernel for part in parts]
                rest += _checks_of(task)
                continue
        rest.append(task)
    return rest


def _pays(launch: Launch, target: Target) -> bool:
    """Its operands have to stay until the commit, so they must be no larger than its results."""
    operands = sum(b.nbytes for b in launch.reads if b.role == "temporary" and b.size > 1)
    plain = not launch.kernel.inner and launch.kernel.rows >= target.in_place_from
    return plain and operands <= sum(buffer.nbytes for buffer in launch.writes)


def _writing(kernel: Kernel, variables: Mapping[Buffer, Buffer]) -> Kernel:
    def rule(code: Scalar) -> Scalar:
        if code.op == "store":
            code.payload = Access(variables[code.payload.buffer], code.payload.address)
        return code.args[1] if code.op == "require" else code

    new = kernel.rewritten(rule)
    stores = [new[code] for code in kernel.stores]
    # Every load comes before every store, since one variable's update may read another's old value.
    code = Kernel.of(kernel.outer, (), stores).code
    return Kernel(kernel.outer, (), tuple(sorted(code, key=lambda each: each.op == "store")))


def _is_safe(kernel: Kernel, committed: set[Buffer]) -> bool:
    """Whether it reads a variable that the commit changes only where it writes it itself."""
    own = {code.payload for code in kernel.stores}
    loads = (code for code in kernel.loads if code.payload.buffer in committed)
    return all(code.payload in own and not code.args for code in loads)


def _checks_of(launch: Launch) -> list[Launch]:
    """A launch that makes the checks of `launch`. It adds up their operands, to have a result."""
    checks = [code.astype(FLOAT32) for code in launch.kernel.code if code.op == "require"]
    if not checks:
        return []
    total = Scalar("reduce", FLOAT32, (sum(checks[1:], checks[0]),), "add")
    unread = Buffer((), FLOAT32, launch.device)
    kernel = Kernel.of((), launch.kernel.outer, [store(unread, ZERO, total)])
    return [dataclasses.replace(launch, kernel=normalise(kernel))]
