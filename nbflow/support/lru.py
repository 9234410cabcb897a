"""A dict as a bounded cache, for values whose key is not the arguments that build them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")


def recall(
    kept: dict[Hashable, _T], key: Hashable, build: Callable[..., _T], most: int, *args: Any
) -> _T:
    """What `kept` has for `key`, or `build(*args)`. Beyond `most`, the least recently used goes."""
    value = kept[key] = kept.pop(key, None) or build(*args)
    if len(kept) > most:
        kept.pop(next(iter(kept)), None)  # another thread may have been quicker
    return value
