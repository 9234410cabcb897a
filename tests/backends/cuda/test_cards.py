"""What `find_cards` says about cards, drivers and packages that do not go together."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

import nbflow as nf
from nbflow.backends.cuda.cards import UnusableCardError, find_cards
from nbflow.tools import doctor

CAPABILITIES = {"P100": (6, 0), "V100": (7, 0), "T4": (7, 5), "H100": (9, 0), "X1": (13, 0)}
ARCHITECTURES = {12: [50, 60, 70, 75, 80, 90, 120], 13: [75, 80, 90, 120]}


class CudaError(Exception):
    def __init__(self, status):
        self.status = status


@pytest.fixture
def machine(monkeypatch):
    """Puts stand-ins for CuPy and NVRTC in place. `extra` is the CUDA that they were built for."""

    def install(*names, driver=13000, extra=13, bindings=None):
        def count():
            if driver // 1000 < extra or not names:
                raise CudaError(35 if driver // 1000 < extra else 100)
            return len(names)

        def properties(number):
            major, minor = CAPABILITIES[names[number]]
            sizes = {"totalGlobalMem": 2**34, "multiProcessorCount": 40}
            return {"name": names[number].encode(), "major": major, "minor": minor, **sizes}

        runtime = SimpleNamespace(
            CUDARuntimeError=CudaError,
            driverGetVersion=lambda: driver,
            runtimeGetVersion=lambda: extra * 1000,
            getDeviceCount=count,
            getDeviceProperties=properties,
        )
        nvrtc = SimpleNamespace(
            nvrtcVersion=lambda: (0, bindings or extra, 0),
            nvrtcGetSupportedArchs=lambda: (0, ARCHITECTURES[bindings or extra]),
        )
        monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(nvrtc=nvrtc))
        monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0")

    return install


@pytest.mark.parametrize(("name", "driver"), [("T4", 12040), ("V100", 13000)])
def test_older_cards_and_drivers_work_with_cuda_12(machine, name, driver):
    machine(name, driver=driver, extra=12)
    (card,) = find_cards()
    assert (card.name, card.capability, card.problem) == (name, CAPABILITIES[name], "")


@pytest.mark.parametrize(
    ("name", "software", "message"),
    [
        (
            "V100",
            {},
            r"V100 .* 7\.0, which CUDA 13 has dropped.*\[cuda12\].*new environment",
        ),
        ("P100", {"extra": 12}, r"P100 .* 6\.0, but nbflow needs 7\.0"),
        ("X1", {"extra": 12}, r"newer than the installed NVRTC.*\[cuda13\]"),
        ("T4", {"driver": 12080}, r"for CUDA 12\.8, too old for the installed CuPy.*\[cuda12\]"),
        ("T4", {"driver": 12080, "extra": 12, "bindings": 13}, r"NVRTC 13.*\[cuda12\]"),
        ("T4", {"driver": 12020, "extra": 12}, r"for CUDA 12\.2, .* 12\.4 or later"),
        ("T4", {"driver": 11080}, r"for CUDA 11\.8, .* 12\.4 or later"),
    ],
)
def test_a_mismatch_is_one_line_with_its_fix(machine, name, software, message):
    machine(name, **software)
    with pytest.raises(UnusableCardError, match=message) as raised:
        find_cards()
    assert "\n" not in str(raised.value)


def test_cupy_without_the_bindings_names_its_own_extra(machine, monkeypatch):
    machine("T4", extra=12)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(UnusableCardError, match=r"cuda\.bindings.*\[cuda12\]"):
        find_cards()


@pytest.mark.parametrize("driver", [0, 13000])
def test_a_machine_without_a_card_has_nothing_to_repair(machine, driver):
    machine(driver=driver)
    with pytest.raises(nf.DeviceError, match="no usable GPU") as raised:
        find_cards()
    assert not isinstance(raised.value, UnusableCardError)


def test_an_old_card_does_not_hide_a_new_one(machine):
    machine("P100", "H100")
    assert [bool(card.problem) for card in find_cards()] == [True, False]


@pytest.mark.parametrize("names", [["V100"], ["V100", "H100"]])
def test_auto_goes_on_to_the_cpu_after_one_line(machine, names):
    machine(*names)
    with pytest.warns(UserWarning, match="CUDA 13 has dropped") as told, nf.Session() as session:
        assert session.run(nf.constant(1.0) + 1) == 2
        assert session.backend == "cpu"
    assert len(told) == 1 and "\n" not in str(told[0].message)
    with pytest.raises(UnusableCardError):
        nf.Session("gpu")


def test_the_doctor_calls_an_unusable_card_a_problem(machine, monkeypatch, capsys):
    machine("V100")
    monkeypatch.setattr(doctor, "_CHECKS", [c for c in doctor._CHECKS if c.part == "gpu back end"])
    assert not doctor.examine()
    assert "PROBLEM gpu back end       The V100" in capsys.readouterr().out
