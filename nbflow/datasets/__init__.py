"""Data sets and a train/test split. Start with `splits.py`. `__all__` is public."""

from nbflow.datasets.cifar import cifar10
from nbflow.datasets.folders import image_folder
from nbflow.datasets.images import digits, fashion_mnist, mnist
from nbflow.datasets.samples import photograph, pride_and_prejudice
from nbflow.datasets.splits import Dataset, train_test_split
from nbflow.datasets.text import characters
from nbflow.datasets.toys import moons, sine, spirals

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
