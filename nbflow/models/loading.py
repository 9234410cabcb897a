"""`nf.models.load`: building a model from its config, and giving it the weights in its files."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbflow import nn, ops
from nbflow.formats.tensor_file import StoredTensor
from nbflow.ir.errors import FormatError
from nbflow.ir.habits import misfit
from nbflow.ir.types import default_float
from nbflow.models import bert, gpt2, llama, resnet, vit
from nbflow.models.family import Family, UnsupportedModelError, supported
from nbflow.models.hub import Repository
from nbflow.models.transformer import SMALL
from nbflow.nn.initialisers import blank_weights
from nbflow.nn.module import walk
from nbflow.ops.core.sources import variable_op
from nbflow.ops.core.tensor import Tensor, Variable

FAMILIES = {
    "bert": bert.FAMILY,
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "resnet": resnet.FAMILY,
    "vit": vit.FAMILY,
}
_NEVER = ("quantization_config", "auto_map", "pruned_heads", "add_cross_attention")
"""Settings that no family has. `auto_map` names code in the repository."""
_HEADS = ("head.", "pooler.")


def load(
    name_or_folder: str | os.PathLike[str],
    classes: int | None = None,
    *,
    revision: str | None = None,
    **settings: Any,
) -> Any:
    """A module with its weights, from the Hugging Face hub or from a folder in its layout.

    `classes` gives it a new head, and 0 gives it none. `settings` replace those of its config.

    >>> model = nf.models.load("openai-community/gpt2", resid_pdrop=0)  # doctest: +SKIP
    >>> model([[15496, 995]]).shape  # doctest: +SKIP
    (1, 2, 50257)
    """
    if classes is not None and (not isinstance(classes, int | np.integer) or classes < 0):
        raise misfit(f"classes is the number of classes, or 0 for no head, not {classes!r}")
    repository = Repository(name_or_folder, revision)
    stored = _flattened(repository.json("config.json"))
    try:
        family = FAMILIES[supported("The model_type", stored.get("model_type"), list(FAMILIES))]
        config, arguments = _config(family, stored, settings), _arguments(family, stored)
        labels = _labels(stored) if classes is None and arguments.get("classes") else []
        if labels or classes is not None:
            arguments["classes"] = len(labels) if classes is None else int(classes)
        with blank_weights():
            blank = family.model(config, **arguments)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"Cannot load {repository.name}. {error}") from None
    filled = _weights(blank, family, repository, new_head=classes is not None)
    model = copy.deepcopy(blank, {id(old): new for old, new in filled.items()})
    if labels:
        model.labels = labels
    return model


def _flattened(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings, with those of rotary positions lifted out of their old or their new group."""
    rope = {**(stored.get("rope_parameters") or {}), **(stored.get("rope_scaling") or {})}
    return stored | {"rope_type" if name == "type" else name: x for name, x in rope.items()}


def _config(family: Family, stored: Mapping[str, Any], settings: dict[str, Any]) -> Any:
    for name in _NEVER:
        if stored.get(name):
            raise UnsupportedModelError(f"The setting {name} is unsupported.")
    for name in family.only.keys() & stored.keys():
        supported(f"The setting {name} =", stored[name], family.only[name])
    fields = {field.name: str(field.type) for field in dataclasses.fields(family.config)}
    if unknown := [name for name in settings if name not in fields]:
        raise misfit(f"This model has no setting {unknown[0]}", f"It has {', '.join(fields)}.")
    given = {name: stored[name] for name in fields if name in stored} | settings
    for name, value in given.items():
        kind: Any = {"int": numbers.Integral, "float": numbers.Real}.get(fields[name])
        if kind and not (isinstance(value, kind) and 0 <= float(value) < math.inf):
            number = "a number" if kind is numbers.Real else "a whole number"
            raise FormatError(f"The setting {name} has to be {number} from 0 up, not {value!r}.")
    return family.config(**given)


def _arguments(family: Family, stored: Mapping[str, Any]) -> dict[str, Any]:
    (name, *_) = stored.get("architectures") or [None]
    known = family.architectures
    return dict(known[supported("The architecture", name, list(known))])


def _labels(stored: Mapping[str, Any]) -> list[str]:
    names = stored.get("id2label") or {}
    count = len(names) or stored.get("num_labels", 2)
    return [names.get(str(number), f"LABEL_{number}") for number in range(count)]


def _weights(
    blank: nn.Module, family: Family, repository: Repository, new_head: bool
) -> dict[Variable, Tensor]:
    """For each variable of `blank`, one that starts from the file's values."""
    variables, tensors = blank.variables(), repository.tensors()
    dense = {part.weight for _, part in walk(blank) if isinstance(part, nn.Dense)}
    filled: dict[Variable, Tensor] = {}
    problems = []
    for key, stored in tensors.items():
        path = family.path_of(key) or ""
        path = path if path in variables else path.replace(".weight", ".scale")
        if key.endswith(tuple(family.unused)) or (new_head and path.startswith("head.")):
            continue
        if path not in variables:
            problems += [f"{key} has no place in the model"] * (not path.startswith(_HEADS))
            continue
        variable = variables[path]
        if variable in dense and not path.startswith(family.untransposed):
            stored = dataclasses.replace(stored, shape=stored.shape[::-1], transposed=True)
        if stored.shape != variable.shape:
            problems.append(f"{key} gives {path} the shape {stored.shape}, not {variable.shape}")
        elif stored.dtype.kind != "f":
            problems.append(f"{key} is {stored.dtype}, and quantised weights are unsupported")
        filled[variable] = _starting_from(stored, variable)
    for path, variable in variables.items():
        if variable not in filled and new_head and path.startswith(_HEADS):
            start = SMALL(variable.sizes, 0, 0) if variable in dense else variable.initial
            filled[variable] = ops.variable(start, variable.dtype, variable.label)
        elif variable not in filled:
            problems.append(f"{path} is missing from the files")
    if problems:
        shown = problems[:8] + [f"and {len(problems) - 8} more"] * (len(problems) > 8)
        listed = "".join(f"\n  {problem}" for problem in shown)
        raise FormatError(f"The weights of {repository.name} do not fit its config:{listed}")
    return filled


def _starting_from(stored: StoredTensor, like: Variable) -> Tensor:
    value = dataclasses.replace(stored, dtype=default_float())
    variable = variable_op(value=value, trainable=like.trainable)
    variable.label = like.label
    return variable
