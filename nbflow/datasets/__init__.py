"""Data sets and a train/test split. Start with `splits.py`. `__all__` is public."""

import typing as _typing

from nbflow.datasets.cifar import cifar10
from nbflow.datasets.folders import image_folder
from nbflow.datasets.images import digits, fashion_mnist, mnist
from nbflow.datasets.samples import photograph, pride_and_prejudice
from nbflow.datasets.splits import Dataset, train_test_split
from nbflow.datasets.text import characters
from nbflow.datasets.toys import moons, sine, spirals
from nbflow.ir.habits import no_such_name as _no_such_name

__all__ = [
    "Dataset",
    "characters",
    "cifar10",
    "digits",
    "fashion_mnist",
    "image_folder",
    "mnist",
    "moons",
    "photograph",
    "pride_and_prejudice",
    "sine",
    "spirals",
    "train_test_split",
]

_ARRAYS = "gives the arrays train_x, train_y, test_x and test_y, and needs no transform or loader."
_ADVICE = {
    "MNIST": f"nf.datasets.mnist() {_ARRAYS}",
    "FashionMNIST": f"nf.datasets.fashion_mnist() {_ARRAYS}",
    "CIFAR10": f"nf.datasets.cifar10() {_ARRAYS}",
    "load_digits": f"nf.datasets.digits() {_ARRAYS}",
}

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _no_such_name(__name__, name, _ADVICE, __all__)
