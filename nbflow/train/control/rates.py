"""The learning rates of a trainer's optimisers, which any thread may read and change."""

from __future__ import annotations

from collections.abc import Sequence

from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Function
from nbflow.ir.traversal import interpret, ordered
from nbflow.ops.core.tensor import Variable
from nbflow.optim.optimizer import Optimizer
from nbflow.optim.settings import setting
from nbflow.runtime.session import Session
from nbflow.train.objective import Phase


class Rates:
    """A new rate waits here until `flush`, so that asking for it never waits for a step."""

    def __init__(self, phases: Sequence[Phase], session: Session) -> None:
        self._by_phase = {phase.name: phase.optimizer for phase in phases}
        self._first, self._session = phases[0].optimizer, session
        self._asked: dict[Variable, float] = {}
        for phase in phases:
            phase.optimizer.sessions.add(session)

    def get(self, optimizer: Optimizer | None = None) -> float:
        """The rate that the next step will have. By default, that of the first phase."""
        lr = (optimizer or self._first).lr
        asked = self._asked.get(lr)
        return float(self._session.read([lr])[0]) if asked is None else asked

    def ask(self, rate: float, phase: str | None) -> None:
        """Set the rate of one phase, or that of the first with the others in proportion."""
        rate = setting("lr", rate)
        if phase is not None and phase not in self._by_phase:
            raise GraphError(f"There is no phase {phase!r}, only {', '.join(self._by_phase)}.")
        lead = self._first if phase is None else self._by_phase[phase]
        rates = {lead.lr: rate}
        for other in set(self._by_phase.values()) - {lead} if phase is None else ():
            now, first = self.get(other), self.get(lead)
            if not first:  # a rate of 0 has lost the proportion
                now, first = float(other.lr.initial), float(lead.lr.initial)
            rates[other.lr] = now * rate / first if first else now
        self._asked.update(rates)

    def flush(self) -> None:
        """Give the session the rates that have been asked for."""
        with self._session.lock:
            if asked := dict(self._asked):
                self._session.write(asked)
            for lr, rate in asked.items():
                if self._asked[lr] == rate:
                    del self._asked[lr]

    def in_use(self) -> tuple[float, float | None]:
        """The first phase's `lr`, and that times its schedule if it has one."""
        if self._first.schedule is None:
            return self.get(), None
        rate = self._first.rate
        read = [x for node in ordered([rate]) if isinstance(x := node.outputs[0], Variable)]
        needs_more = any(
            n.op.reference is None and n.outputs[0] not in set(read) for n in ordered([rate])
        )
        if needs_more:  # such as a placeholder
            return self.get(), None
        (value,) = interpret(Function(tuple(read), (rate,)), self._session.read(read))
        return self.get(), float(value)
