"""Limits that systemd, Slurm or a container set on a group above this process."""

import os

import psutil
import pytest

from nbflow.runtime.config.host import usable_cores, usable_memory

MIB = 2**20

SYSTEMD = {
    "membership": "0::/system.slice/jupyter-ada.service\n",
    "system.slice/memory.max": "max\n",
    "system.slice/cpu.max": "800000 100000\n",
    "system.slice/jupyter-ada.service/memory.max": f"{64 * MIB}\n",
    "system.slice/jupyter-ada.service/cpu.max": "100000 100000\n",
    "system.slice/jupyter-bob.service/memory.max": f"{MIB}\n",
}
ON_A_PARENT = {
    "membership": "0::/job_7/step_0/task_0\n",
    "job_7/memory.high": f"{64 * MIB}\n",
    "job_7/cpu.max": "50000 100000\n",
    "job_7/step_0/task_0/memory.max": f"{128 * MIB}\n",
    "job_7/step_0/task_0/cpu.max": "max 100000\n",
}
VERSION_1 = {
    "membership": "5:cpuset:/other\n4:memory:/slurm/job:7/step_0\n3:cpu,cpuacct:/slurm\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/slurm/job:7/memory.limit_in_bytes": f"{64 * MIB}\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/slurm/cpu.cfs_quota_us": "100000\n",
    "cpu/slurm/cpu.cfs_period_us": "100000\n",
}
CONTAINER_THAT_SEES_THE_HOSTS_NAMES = {
    "membership": "4:memory:/docker/3f1c\n3:cpu,cpuacct:/docker/3f1c\n",
    "memory/memory.limit_in_bytes": f"{64 * MIB}\n",
    "cpu/cpu.cfs_quota_us": "100000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)


@pytest.mark.skipif(os.name == "nt", reason="the names of groups have colons")
@pytest.mark.parametrize(
    "files", [SYSTEMD, ON_A_PARENT, VERSION_1, CONTAINER_THAT_SEES_THE_HOSTS_NAMES]
)
def test_the_lowest_limit_above_the_process_holds(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path, tmp_path / "membership") == 64 * MIB
    assert usable_cores(tmp_path, tmp_path / "membership") == 1


def test_without_control_groups_the_whole_machine_is_usable(tmp_path):
    absent = tmp_path / "absent"
    assert usable_memory(absent, absent) == psutil.virtual_memory().total
    assert usable_cores(absent, absent) == 16
