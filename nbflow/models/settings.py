"""Reading a model's `config.json`: each setting is checked, and then used or refused by name."""

from __future__ import annotations

import math
import numbers
import typing
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any

from nbflow.ir.errors import FormatError
from nbflow.ir.habits import misfit
from nbflow.models.family import Family, UnsupportedModelError, supported

_NEVER = ("quantization_config", "auto_map", "pruned_heads", "add_cross_attention")
"""Settings that no family has. `auto_map` names code in the repository."""


def flattened(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings, with those of rotary positions lifted out of their old or their new group."""
    rope = {**_group(stored, "rope_parameters"), **_group(stored, "rope_scaling")}
    return stored | {"rope_type" if name == "type" else name: x for name, x in rope.items()}


def config_of(family: Family, stored: Mapping[str, Any], settings: dict[str, Any]) -> Any:
    """The family's config from the `stored` settings, with the user's `settings` over them."""
    for name in _NEVER:
        if stored.get(name):
            raise UnsupportedModelError(f"The setting {name} is unsupported.")
    for name in family.only.keys() & stored.keys():
        supported(f"The setting {name} =", stored[name], family.only[name])
    kinds = typing.get_type_hints(family.config)
    if unknown := [name for name in settings if name not in kinds]:
        raise misfit(f"This model has no setting {unknown[0]}", f"It has {', '.join(kinds)}.")
    given = {name: stored[name] for name in kinds if name in stored} | settings
    for name, value in given.items():
        checked(name, kinds[name], value)
    return family.config(**given)


def arguments_of(family: Family, stored: Mapping[str, Any]) -> dict[str, Any]:
    """What the family's model takes after its config, for the head that was stored."""
    names, known = stored.get("architectures"), list(family.architectures)
    if not names or not isinstance(names, list):
        raise FormatError(
            f'config.json has to name its head, as in "architectures": ["{known[0]}"]. '
            f"nbflow has {', '.join(known)}."
        )
    return dict(family.architectures[supported("The architecture", names[0], known)])


def labels_of(stored: Mapping[str, Any]) -> list[str]:
    """The names of a classifier's classes."""
    names = _group(stored, "id2label")
    count = len(names) or checked("num_labels", int, stored.get("num_labels", 2))
    return [names.get(str(number), f"LABEL_{number}") for number in range(count)]


def checked(name: str, kind: Any, value: Any) -> Any:
    """`value`, unless a setting of this name and type cannot have it."""
    if wanted := _wanted(name, kind, value):
        raise FormatError(f"The setting {name} has to be {wanted}, not {value!r}.")
    return value


def _group(stored: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    group = stored.get(name) or {}
    if not isinstance(group, dict):
        raise FormatError(f"The setting {name} has to be a JSON object, not {group!r}.")
    return group


def _wanted(name: str, kind: Any, value: Any) -> str | None:
    """In words, what a setting of the type `kind` has to be; None if `value` is that."""
    if isinstance(kind, UnionType):
        each = [_wanted(name, part, value) for part in typing.get_args(kind)]
        return None if None in each else " or ".join(map(str, each))
    if typing.get_origin(kind):
        listed = isinstance(value, list | tuple) and len(value) > 0
        fits = listed and not any(_wanted(name, int, part) for part in value)
        return None if fits else "a list of sizes"
    if kind not in (int, float):
        plain = {bool: "true or false", str: "text", NoneType: "null"}
        return None if isinstance(value, kind) else plain[kind]
    if kind is int and name.endswith("_id"):  # some configs write -1 for no token
        words, low, high = "a whole number", -math.inf, math.inf
    elif kind is int:
        words, low, high = "a whole number from 1 up", 1, math.inf
    elif "drop" in name:
        words, low, high = "a number from 0 up and below 1", 0, 1
    else:
        words, low, high = "a number from 0 up", 0, math.inf
    number: Any = numbers.Integral if kind is int else numbers.Real
    fits = isinstance(value, number) and not isinstance(value, bool) and low <= value < high
    return None if fits else words
