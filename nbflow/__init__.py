"""nbflow: dataflow graphs that live in Jupyter.

Each package lists its public names in its own `__all__`. Importing nbflow loads only NumPy:
the names in `_LAZY` need other packages, and are imported when they are first used.
"""

import importlib as _importlib
import typing as _typing

from nbflow import datasets, nn, ops, optim, runtime, transforms
from nbflow.ir.errors import (
    DeviceError,
    DTypeError,
    FeedError,
    FormatError,
    GradientError,
    GraphError,
    NbflowError,
    NonFiniteError,
    OutOfMemoryError,
    ShapeError,
    StaleGraphWarning,
)
from nbflow.ir.habits import no_such_name as _no_such_name
from nbflow.ir.types import set_default_float
from nbflow.ops import *  # noqa: F403
from nbflow.ops.core.foreign_names import FOREIGN_NAMES as _FOREIGN_NAMES
from nbflow.runtime import *  # noqa: F403
from nbflow.support.version import __version__ as __version__
from nbflow.transforms import *  # noqa: F403

__all__ = [
    "DTypeError",
    "DeviceError",
    "FeedError",
    "FormatError",
    "GradientError",
    "GraphError",
    "NbflowError",
    "NonFiniteError",
    "OutOfMemoryError",
    "ShapeError",
    "StaleGraphWarning",
    "datasets",
    "nn",
    "optim",
    "set_default_float",
]
__all__ += ops.__all__
__all__ += runtime.__all__
__all__ += transforms.__all__

if _typing.TYPE_CHECKING:  # one line for each name in _LAZY, for type checkers and editors
    import nbflow.models as models  # noqa: F401
    from nbflow.formats.checkpoint import load as load
    from nbflow.formats.checkpoint import save as save
    from nbflow.formats.onnx.exporting.model import export_onnx as export_onnx
    from nbflow.formats.onnx.importing.model import import_onnx as import_onnx
    from nbflow.notebook.widgets.explorer import explore as explore
    from nbflow.notebook.widgets.panel import device_panel as device_panel
    from nbflow.notebook.widgets.stepping import backprop as backprop
    from nbflow.sweeps.running import sweep as sweep
    from nbflow.testing.gradient_check import check_gradients as check_gradients
    from nbflow.train.callbacks.checkpoints import Checkpoint as Checkpoint
    from nbflow.train.callbacks.logs import CSVLog as CSVLog
    from nbflow.train.callbacks.logs import TensorBoardLog as TensorBoardLog
    from nbflow.train.callbacks.monitors import EarlyStopping as EarlyStopping
    from nbflow.train.callbacks.monitors import ReduceOnPlateau as ReduceOnPlateau
    from nbflow.train.callbacks.show import Show as Show
    from nbflow.train.lbfgs import lbfgs as lbfgs
    from nbflow.train.monitoring.watching import watch as watch
    from nbflow.train.objective import Phase as Phase
    from nbflow.train.trainer import Trainer as Trainer
    from nbflow.viz.graph.drawing import draw as draw
    from nbflow.viz.plots.figures import plot_curves as plot_curves
    from nbflow.viz.plots.figures import plot_gradients as plot_gradients
    from nbflow.viz.plots.figures import plot_histograms as plot_histograms
    from nbflow.viz.plots.figures import plot_updates as plot_updates

_LAZY: dict[str, str] = {
    # name: the module that defines it
    "device_panel": "nbflow.notebook.widgets.panel",
    "explore": "nbflow.notebook.widgets.explorer",
    "backprop": "nbflow.notebook.widgets.stepping",
    "check_gradients": "nbflow.testing.gradient_check",
    "lbfgs": "nbflow.train.lbfgs",
    "load": "nbflow.formats.checkpoint",
    "save": "nbflow.formats.checkpoint",
    "Checkpoint": "nbflow.train.callbacks.checkpoints",
    "EarlyStopping": "nbflow.train.callbacks.monitors",
    "ReduceOnPlateau": "nbflow.train.callbacks.monitors",
    "CSVLog": "nbflow.train.callbacks.logs",
    "TensorBoardLog": "nbflow.train.callbacks.logs",
    "Show": "nbflow.train.callbacks.show",
    "Phase": "nbflow.train.objective",
    "watch": "nbflow.train.monitoring.watching",
    "export_onnx": "nbflow.formats.onnx.exporting.model",
    "import_onnx": "nbflow.formats.onnx.importing.model",
    "sweep": "nbflow.sweeps.running",
    "Trainer": "nbflow.train.trainer",
    "plot_curves": "nbflow.viz.plots.figures",
    "plot_gradients": "nbflow.viz.plots.figures",
    "plot_histograms": "nbflow.viz.plots.figures",
    "plot_updates": "nbflow.viz.plots.figures",
    "draw": "nbflow.viz.graph.drawing",
}
_EXTRA_OF_PACKAGE = {"cloudpickle": "dask", "dask": "dask", "distributed": "dask", "onnx": "onnx"}


def __getattr__(name: str) -> _typing.Any:
    if name == "models":
        return _importlib.import_module("nbflow.models")
    if name not in _LAZY:
        raise _no_such_name("nbflow", name, _FOREIGN_NAMES, __dir__())
    try:
        module = _importlib.import_module(_LAZY[name])
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "nbflow":
            raise
        return _unavailable(name, package)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY, "models", "__version__", "load_ipython_extension"})


def _unavailable(name: str, package: str) -> _typing.Callable[..., _typing.NoReturn]:
    """A stand-in that fails when it is called, so that `help(nbflow)` works without the extras."""
    extra = _EXTRA_OF_PACKAGE.get(package)
    what, target = (f"the {extra} extra", f'".[{extra}]"') if extra else ("nbflow again", ".")
    message = (
        f"nf.{name} needs {package}, which is not installed.\n"
        f"Install {what}: run pip install {target} in your clone of nbflow."
    )

    def fail(*args: object, **options: object) -> _typing.NoReturn:
        raise ModuleNotFoundError(message, name=package)

    fail.__name__, fail.__doc__ = name, message
    return fail


def load_ipython_extension(shell: _typing.Any) -> None:
    """What `%load_ext nbflow` calls."""
    from nbflow.notebook import extension

    extension.load_ipython_extension(shell)
