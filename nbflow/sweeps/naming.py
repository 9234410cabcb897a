"""The hash of a trial's parameters, which names its file in a sweep folder.

It is a stored format. nbflow's public objects count by the name that users call them, so the
module that defines one can move. Those of version 0.1 keep the spelling that they had there.
"""

from __future__ import annotations

import dataclasses
import inspect
import io
import pickle
import sys
from collections.abc import Mapping
from functools import partial
from types import FunctionType
from typing import Any

from dask.base import normalize_token, tokenize
from dask.hashing import hash_buffer_hex

from nbflow.ir.graph import Op
from nbflow.train.callbacks.monitors import EarlyStopping

_PACKAGES = ("ops", "nn", "optim", "datasets", "")
"""Where version 0.1 had public names; the last is `nf` itself."""
_FIRST_SPELLINGS = {
    "datasets.images": "digits fashion_mnist mnist",
    "datasets.splits": "Dataset train_test_split",
    "datasets.toys": "moons sine spirals",
    "formats.checkpoint": "load save",
    "formats.onnx.exporting.model": "export_onnx",
    "formats.onnx.importing.model": "import_onnx",
    "ir.errors": "DTypeError DeviceError FeedError FormatError GradientError GraphError "
    "NbflowError NonFiniteError OutOfMemoryError ShapeError StaleGraphWarning",
    "ir.types": "set_default_float",
    "nn.attention": "MultiHeadAttention",
    "nn.convolutions": "Conv1D Conv2D ConvTranspose1D ConvTranspose2D",
    "nn.dense": "Dense Embedding",
    "nn.initialisers": "glorot_normal glorot_uniform he_normal he_uniform normal",
    "nn.module": "Module Sequential",
    "nn.norms": "BatchNorm LayerNorm",
    "nn.recurrent": "GRU LSTM",
    "nn.weightless": "AvgPool1D AvgPool2D Dropout Flatten MaxPool1D MaxPool2D Unflatten Upsample",
    "notebook.explorer": "explore",
    "notebook.panel": "device_panel",
    "notebook.stepping": "backprop",
    "ops.blocks": "device scope",
    "ops.seeds": "seed",
    "ops.tensor": "Tensor Variable",
    "optim.clipping": "clip_by_global_norm global_norm",
    "optim.optimizer": "Optimizer",
    "optim.rules": "SGD Adam AdamW RMSprop",
    "optim.schedules": "cosine exponential linear warmup",
    "runtime.config": "DeviceConfig",
    "runtime.session": "Session default_session run",
    "runtime.virtual_devices": "VirtualDevices",
    "sweeps.running": "sweep",
    "train.callbacks": "Checkpoint EarlyStopping",
    "train.gradient_check": "check_gradients",
    "train.quasi_newton": "lbfgs",
    "train.trainer": "Trainer",
    "transforms.branches": "cond",
    "transforms.custom": "custom_gradient",
    "transforms.gradients": "grad",
    "transforms.jacobians": "hessian hvp jacobian",
    "transforms.numpy_ops": "numpy_op",
    "transforms.scans": "scan",
    "transforms.whiles": "while_loop",
    "viz.graph.drawing": "draw",
    "viz.plots.figures": "plot_curves plot_gradients plot_histograms plot_updates",
}
"""Part of the format, and not a map of today's modules: never edit it."""


def trial_hash(params: Mapping[str, Any], settings: tuple[Any, ...]) -> str:
    """Sixteen hex digits that are the same in every process and every version."""
    return tokenize(_by_name(params), settings)[:16]


def _by_name(value: Any) -> Any:
    """`value` with names for its functions, since their pickles differ from kernel to kernel."""
    if isinstance(value, Mapping):
        return sorted((repr(name), _by_name(part)) for name, part in value.items())
    if isinstance(value, list | tuple):
        return [_by_name(part) for part in value]
    if isinstance(value, Op | str | int | float | None):
        return repr(value)
    if (inspect.isfunction(value) or inspect.isclass(value)) and "<" not in value.__qualname__:
        return f"<{_public_module(value) or value.__module__}.{value.__qualname__}>"
    return _unmoved(value)


def _public_module(thing: Any) -> str | None:
    """The module under which a public function or class of nbflow is hashed."""
    if str(getattr(thing, "__module__", "")).partition(".")[0] != "nbflow":
        return None
    name, root = getattr(thing, "__qualname__", ""), sys.modules["nbflow"]
    for key in dict.fromkeys([*_PACKAGES, *dir(root)]):
        package = vars(root).get(key) if key else root
        if inspect.ismodule(package) and getattr(package, name, None) is thing:
            first = (path for path, names in _FIRST_SPELLINGS.items() if name in names.split())
            return f"nbflow.{next(first, key) if key in _PACKAGES else key}".rstrip(".")
    return None


def _unmoved(value: Any) -> Any:
    """`value`, with stand-ins for the objects of nbflow that Dask would hash by their module."""
    if isinstance(value, partial):
        return partial(_unmoved(value.func), *_unmoved(value.args), **_unmoved(value.keywords))
    if type(value) in (list, tuple):
        return type(value)(map(_unmoved, value))
    if type(value) is dict:
        return {name: _unmoved(part) for name, part in value.items()}
    return _StandIn(value) if _public_module(value) or _public_module(type(value)) else value


@dataclasses.dataclass
class _StandIn:
    """Has the token that Dask would give `thing` if it were defined in its public module."""

    thing: Any

    def __call__(self) -> None:
        """A `partial` takes only what can be called."""

    def __dask_tokenize__(self) -> Any:
        thing, file = self.thing, io.BytesIO()
        if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
            _, options, fields = normalize_token(thing)
            parts = [(name, normalize_token(_unmoved(getattr(thing, name)))) for name, _ in fields]
            return normalize_token(_StandIn(type(thing))), options, parts
        try:
            _Pickler(file, 5).dump(thing)
        except (pickle.PicklingError, TypeError):  # it holds a lambda, say
            return normalize_token(thing)
        return hash_buffer_hex(file.getvalue()), []


class _Pickler(pickle._Pickler):
    """Writes nbflow's public functions and classes under their public modules."""

    def reducer_override(self, thing: Any) -> Any:
        """A callback counts by its settings, which keep the form that they had in version 0.1."""
        if type(thing) is not EarlyStopping:
            return NotImplemented
        state: dict[str, Any] = {"monitor": thing.monitor, "mode": thing.mode}
        state["_scan"] = [], 0, 0, None
        state |= {name: getattr(thing, name) for name in ("patience", "min_delta", "restore_best")}
        return *thing.__reduce_ex__(5)[:2], state

    def save_global(self: Any, thing: Any, name: str | None = None) -> None:
        if not (module := _public_module(thing)):
            return super().save_global(thing, name)  # type: ignore[misc]
        self.save(module)
        self.save(thing.__qualname__)
        self.write(pickle.STACK_GLOBAL)
        self.memoize(thing)

    dispatch = {**pickle._Pickler.dispatch, FunctionType: save_global}  # noqa: RUF012
