"""Counting the plans that a test makes."""

import pytest

from nbflow.runtime import subgraph


@pytest.fixture
def compiled(monkeypatch):
    """The shapes of the first feed in each plan that is made for a compiled back end."""
    shapes, make_plan = [], subgraph.make_plan

    def counting(step, sizes, place, targets):
        plan = make_plan(step, sizes, place, targets)
        if all(target.compiled for target in targets.values()):
            shapes.append(plan.feeds[0].shape if plan.feeds else ())
        return plan

    monkeypatch.setattr(subgraph, "make_plan", counting)
    return shapes
