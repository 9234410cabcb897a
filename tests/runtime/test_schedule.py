"""The executor's policy, on a clock that the test advances."""

import heapq

from nbflow.runtime.execution.schedule import Piece, Schedule


def starts(jobs, threads, priorities=None):
    """When each piece starts. A job is a list of (name, device, seconds, positions it follows)."""
    devices = {piece[1]: 0 for job in jobs for piece in job}
    schedule, running, found = Schedule(devices | (priorities or {}), threads), [], {}

    def start(turns, now):
        for turn in turns:
            name, _, seconds, _ = turn.progress.job[turn.position]
            found[name] = now
            heapq.heappush(running, (now + seconds, turn))

    for job in jobs:
        start(schedule.add(job, [Piece(device, after, list) for _, device, _, after in job]), 0)
    while running:
        now, turn = heapq.heappop(running)
        start(schedule.finish(turn), now)
    assert not schedule.queues
    return found


def diamond(left, right):
    return [
        ("top", "cpu:0", 1, ()),
        ("left", left, 10, (0,)),
        ("right", right, 20, (0,)),
        ("bottom", "cpu:0", 1, (1, 2)),
    ]


def single(name, device):
    return [(name, device, 10, ())]


def test_branches_start_together_and_the_join_waits_for_both():
    assert starts([diamond("cpu:0", "cpu:1")], 2) == {"top": 0, "left": 1, "right": 1, "bottom": 21}


def test_with_one_thread_the_urgent_branch_goes_first():
    assert starts([diamond("cpu:0", "cpu:1")], 1)["left"] == 1
    found = starts([diamond("cpu:0", "cpu:1")], 1, {"cpu:1": -1})
    assert (found["right"], found["left"]) == (1, 21)


def test_a_gpu_takes_no_thread_from_the_budget():
    assert starts([diamond("cpu:0", "gpu:0")], 1)["bottom"] == 21


def test_jobs_that_share_a_device_keep_their_order():
    jobs = [single("a", "cpu:0"), diamond("cpu:0", "cpu:1"), single("b", "cpu:1")]
    found = starts([*jobs, single("apart", "cpu:2")], 4, {"cpu:1": -1})
    assert [found[name] for name in ("a", "apart", "top", "b")] == [0, 0, 10, 32]


def test_an_urgent_job_overtakes_those_that_wait_for_a_thread():
    jobs = [single("a", "cpu:0"), single("b", "cpu:1"), single("urgent", "cpu:2")]
    assert starts(jobs, 1, {"cpu:2": -1}) == {"a": 0, "urgent": 10, "b": 20}
