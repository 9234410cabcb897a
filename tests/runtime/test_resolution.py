"""The rules for configurations, site defaults and the host's size. None needs a card."""

import math
import os
import pickle

import pytest

import nbflow as nf
from nbflow import DeviceConfig, VirtualDevices
from nbflow.runtime.config.host import usable_cores, usable_memory
from nbflow.runtime.config.site import read_site
from tests.runtime.machines import MIB, cards, cpus, resolved

ONE = VirtualDevices([1])

WITHOUT_A_CARD = [
    ("must be an integer", {"visible_gpus": ["a"]}),
    ("must not be repeated", {"visible_gpus": [0, 0]}),
    ("memory fraction cannot be combined", {"gpus": [ONE], "memory_fraction": 0.5}),
    ("exactly one entry", {"gpus": [ONE], "visible_gpus": [0, 1]}),
    ("exactly one entry", {"gpus": [ONE, ONE], "visible_gpus": [0]}),
    ("Ordinals must be on every", {"gpus": [ONE.replace(device_ordinal=[1]), ONE]}),
    ("Ordinals must be as many", {"gpus": [ONE.replace(device_ordinal=[1, 2])]}),
    ("Priorities must be on every", {"gpus": [ONE, ONE.replace(priority=[0])]}),
    ("Priorities must be as many", {"cpu": VirtualDevices([1, 2], [0])}),
    ("card's range", {"gpus": [ONE.replace(priority=[1])]}),
    *(("positive, finite", {"cpu": VirtualDevices([bad])}) for bad in (0, -1, math.nan, math.inf)),
    ("threads must be an integer", {"threads": 0}),
    ("takes nf.VirtualDevices", {"cpu": [512, 512]}),
    ("A share must be a fraction", {"gpu_shares": [1.5]}),
]
WITH_TWO_CARDS = [
    ("must exist", {"visible_gpus": [2]}),
    ("exactly one entry", {"gpus": [ONE]}),
    ("runs from 0 to -1", {"gpus": [ONE.replace(priority=[-2])], "visible_gpus": [1]}),
    ("add up to 9 GiB", {"gpus": [VirtualDevices([8192, 1024]), ONE]}),
    ("that the host has", {"cpu": VirtualDevices([16384, 1])}),
    ("one entry for each of gpu:0, gpu:1", {"gpu_shares": [0.5]}),
    ("add up to 1.2", {"gpu_count": 1, "devices_per_gpu": 2, "gpu_shares": [0.6, 0.6]}),
]


@pytest.mark.parametrize(("rule", "fields"), WITHOUT_A_CARD)
def test_rules_that_need_no_card(rule, fields):
    with pytest.raises(nf.DeviceError, match=rule):
        DeviceConfig(**fields)


@pytest.mark.parametrize(("rule", "fields"), WITH_TWO_CARDS)
def test_rules_about_the_machine(rule, fields):
    config = DeviceConfig(**fields)
    with pytest.raises(nf.DeviceError, match=rule):
        resolved(config, cards(2))


def test_visible_cards_in_a_config_proto_are_integers():
    with pytest.raises(nf.DeviceError, match="must be integers"):
        DeviceConfig.from_config_proto(b"\x32\x05\x2a\x03" + b"0,a")


def test_a_device_keeps_its_priority_and_fraction_through_the_sort():
    config = DeviceConfig(gpus=[VirtualDevices([0.5, 2], [-1, 0], [7, 3])], visible_gpus=[1])
    found = [(s.name, s.memory_limit_bytes, s.priority) for s in resolved(config, cards(2))[:2]]
    assert found == [("gpu:0", 2 * MIB, 0), ("gpu:1", MIB // 2, -1)]


def test_an_even_split_leaves_explicit_limits_alone():
    config = DeviceConfig(gpus=[VirtualDevices(), ONE], devices_per_gpu=2)
    limits = [spec.memory_limit_bytes // MIB for spec in resolved(config, cards(2)) if spec.card]
    assert limits == [4096, 4096, 1]


def test_the_shares_of_a_card_do_not_overlap():
    config = DeviceConfig(devices_per_gpu=3, gpu_shares=[0.25, None, 0.75, 0.5, None, None])
    parts = [spec.part for spec in resolved(config, cards(2))[:4]]
    assert parts == [(0, 0.25), None, (0.25, 1), (0, 0.5)]


@pytest.mark.parametrize(("threads", "expected"), [(None, [3, 3, 2]), (2, [1, 1, 1])])
def test_cpu_devices_share_the_threads(threads, expected):
    assert [spec.threads for spec in resolved(cpus(1, 1, 1, threads=threads))] == expected


def site(folder, *texts):
    files = [folder / f"site{number}.toml" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text.encode())
    return read_site(files)


def limits(config, *machine):
    return [spec.memory_limit_bytes / MIB for spec in resolved(config, *machine)]


def test_the_rest_is_what_the_others_leave_of_the_host_the_card_or_the_cap(tmp_path):
    entry = VirtualDevices([1024, "rest", "rest"])
    assert limits(DeviceConfig(entry)) == [1024, 7680, 7680]
    assert limits(DeviceConfig(gpus=[entry]), cards(1))[:3] == [1024, 3584, 3584]
    capped = site(tmp_path, "cpu_memory_mb = 2048\ngpu_memory_mb = 4096")
    config = DeviceConfig(entry, gpus=[entry, VirtualDevices()])
    assert limits(config, cards(2), capped) == [1024, 1024, 1024, 1024, 1024, 512, 512]
    with pytest.raises(nf.DeviceError, match='leaves no "rest"'):
        resolved(cpus(16384, "rest"))
    with pytest.raises(nf.DeviceError, match="cpu_memory_mb = 2048"):
        resolved(cpus(2048, "rest"), (), capped)


def test_the_rest_is_copied_and_compared_but_not_written_for_tensorflow():
    entry = VirtualDevices([1, "rest"])
    assert pickle.loads(pickle.dumps(entry)) == entry != VirtualDevices([1, 0])
    assert entry.replace(priority=[0, -1]).memory_limit_mb == (1, "rest")
    assert entry.replace(memory_limit_mb=[1, 2]) == VirtualDevices([1, 2])
    for write in (entry.to_bytes, entry.to_text, DeviceConfig(gpus=[entry]).to_config_proto):
        with pytest.raises(nf.FormatError, match="only numbers"):
            write()


def test_a_user_can_lower_a_cap_but_not_raise_it(tmp_path):
    system = 'backend = "gpu"\nthreads = 4\ngpu_memory_mb = 1024'
    found = site(tmp_path, system, '\ufeffbackend = "cpu"\r\nthreads = 2\r\ngpu_memory_mb = 4096')
    assert found.backend == "cpu"
    gpu, cpu = resolved(DeviceConfig(), cards(1), found)
    assert (gpu.memory_limit_bytes, cpu.threads) == (1024 * MIB, 2)
    with pytest.raises(nf.DeviceError, match=r"gpu_memory_mb = 1024 in .*site0\.toml"):
        resolved(DeviceConfig(gpus=[VirtualDevices([1000, 25])]), cards(1), found)
    with pytest.raises(nf.DeviceError, match=r"threads = 2 in .*site1\.toml"):
        resolved(DeviceConfig(threads=3), (), found)


@pytest.mark.parametrize(
    "text", ["threads = ", "thread = 2", "threads = 1.5", 'cpu_memory_mb = "1G"', 'backend = "tpu"']
)
def test_a_bad_site_file_is_named(tmp_path, text):
    with pytest.raises(nf.FormatError, match=r"site0\.toml"):
        site(tmp_path, text)


@pytest.mark.parametrize(
    ("files", "affinity", "expected"),
    [
        ({"cpu.max": "200000 100000\n"}, 64, 2),
        ({"cpu.max": "max 100000\n"}, 2, 2),
        ({"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, 2),
        ({}, 64, 64),
    ],
)
def test_a_container_gets_its_own_cores(tmp_path, monkeypatch, files, affinity, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
    assert usable_cores(tmp_path) == expected


def test_a_container_gets_its_own_memory(tmp_path):
    (tmp_path / "memory.max").write_text("1048576\n")
    assert usable_memory(tmp_path) == MIB
