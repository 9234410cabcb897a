"""Data sets and a train/test split. Start with `splits.py`. `__all__` is public."""

from nbflow.datasets.images import digits, fashion_mnist, mnist
from nbflow.datasets.splits import Dataset, train_test_split
from nbflow.datasets.toys import moons, sine, spirals

__all__ = [
    "Dataset",
    "digits",
    "fashion_mnist",
    "mnist",
    "moons",
    "sine",
    "spirals",
    "train_test_split",
]
