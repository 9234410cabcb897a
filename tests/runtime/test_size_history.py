"""The policy for changing shapes, without a step."""

from nbflow.runtime.size_history import SizeHistory


def test_a_size_among_others_gets_an_exact_plan_once_its_padding_has_cost_as_much():
    history, waste = SizeHistory(), {21: 1 / 16, 22: 1 / 1000}

    def padded(n):
        return bool(history.padding({"n": n}))

    assert not padded(20)
    for lap in range(1, 30):
        for n in filter(padded, waste):
            history.calls += 1
            history.count({"n": n}, lambda n=n: waste[n])
        assert (padded(21), padded(22)) == (lap < 16, True)
