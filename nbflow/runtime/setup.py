"""Opening the devices of a back end, and finding the device of a node."""

from __future__ import annotations

from nbflow.backends.cuda.cards import Card, UnusableCardError, find_cards, with_priority_range
from nbflow.backends.protocol import Backend
from nbflow.backends.reference import ReferenceBackend
from nbflow.ir.errors import DeviceError, GraphError
from nbflow.ir.graph import Node
from nbflow.ir.messages import warn
from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.config.host import this_host
from nbflow.runtime.config.resolution import Spec, resolve, thread_budget
from nbflow.runtime.config.site import BACKENDS, read_site, site_files
from nbflow.runtime.execution.executor import Executor
from nbflow.runtime.execution.schedule import Schedule
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.ledger import folder_for, ledger_in

PRECISIONS = ("float32", "tf32", "bfloat16")


class Setup:
    """A back end with its devices. Unplaced nodes go to the first."""

    def __init__(self, requested: str, config: DeviceConfig, precision: str) -> None:
        if requested not in BACKENDS:
            raise DeviceError(f"{requested!r} is not a back end. Use one of {', '.join(BACKENDS)}.")
        if precision not in PRECISIONS:
            raise GraphError(f"precision is one of {', '.join(PRECISIONS)}, not {precision!r}.")
        if not isinstance(config, DeviceConfig):
            raise DeviceError(
                f"config is an nf.DeviceConfig, but this is {config!r}. Write, for example, "
                "nf.DeviceConfig(cpu=nf.VirtualDevices(memory_limit_mb=[512, 512]))."
            )
        self.requested, self.config, self.precision = requested, config, precision
        self.host, self.site = this_host(), read_site(site_files())
        wanted = self.site.backend if requested == "auto" else requested
        try:
            specs = resolve(config, _cards(wanted, config), self.host, self.site)
            if specs[0].card and specs[0].card.problem:
                raise UnusableCardError(specs[0].card.problem)
        except UnusableCardError as error:
            if wanted != "auto":
                raise
            warn(f"{error} Using the cpu back end.")
            specs = resolve(config, [], self.host, self.site)
        if wanted == "gpu" and not specs[0].card:
            raise DeviceError('This configuration hides every GPU. Use it with backend="cpu".')
        self.backend = specs[0].name[:3] if wanted == "auto" else wanted
        self.lacks = _lacks_bfloat16(self.backend, specs) if precision == "bfloat16" else None
        """What cannot compute in the precision that was asked for, so that float32 is used."""
        used = "float32" if self.lacks else precision
        if folder := folder_for(self.site):
            ledger_in(folder).note_caps(self.site)
        self.devices = {
            s.name: Device(s, _open(self.backend, s, used, self.host.cores), folder) for s in specs
        }
        self.default = specs[0].name
        self.threads = thread_budget(config, self.host, self.site)
        self.split = any(name.endswith(":1") for name in self.devices)
        """Whether there are two devices of a kind, so that steps have to run side by side."""
        self.executor = Executor(Schedule({s.name: s.priority for s in specs}, self.threads))
        self._told: set[str] = set()

    def find(self, node: Node) -> str | None:
        """The name of the device for `node`, if there is one. Data from `put` goes anywhere."""
        wanted = node.origin.device or self.default
        if wanted in self.devices:
            return wanted
        if not (self.config.soft_placement or node.attrs.get("follows")):
            return None
        return first if (first := f"{wanted[:3]}:0") in self.devices else self.default

    def place(self, node: Node) -> str:
        """`find`, with an error if there is no device, and a warning if it is another."""
        wanted, found = node.origin.device, self.find(node)
        if found and wanted in (None, found):
            return found
        problem = f"A node is placed on {wanted}, but the devices are {', '.join(self.devices)}."
        if found is None:
            raise DeviceError(
                f"{problem}\n  {node.origin}\nConfigure that device, or let such nodes move with "
                "nf.DeviceConfig(soft_placement=True)."
            )
        if wanted and wanted not in self._told and not node.attrs.get("follows"):
            self._told.add(wanted)
            warn(f"{problem} With soft placement, such nodes run on {found}.\n  {node.origin}")
        return found


def _cards(backend: str, config: DeviceConfig) -> list[Card]:
    if backend not in ("auto", "gpu"):
        return []
    try:
        cards = find_cards()
    except DeviceError as error:
        if backend == "gpu" or isinstance(error, UnusableCardError):
            raise
        return []
    urgent = any(priority for entry in config.gpus for priority in entry.priority)
    asked = (config.visible_gpus or range(len(config.gpus))) if urgent else ()
    return [with_priority_range(card) if card.number in asked else card for card in cards]


def _lacks_bfloat16(backend: str, specs: list[Spec]) -> str | None:
    if backend != "gpu":
        return f"The {backend} back end"
    old = (spec.card for spec in specs if spec.card and spec.card.capability < (8, 0))
    return next((f"Card {card.number} ({card.name})" for card in old), None)


def _open(backend: str, spec: Spec, precision: str, cores: int) -> Backend:
    if backend == "reference":
        return ReferenceBackend()
    if spec.card is None:
        from nbflow.backends.cpu.backend import CpuBackend

        return CpuBackend(spec.threads)
    from nbflow.backends.cuda.backend import CudaBackend

    return CudaBackend(spec.card, spec.priority, spec.part, precision, cores)
