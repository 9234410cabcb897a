"""`nf.models.load`: building a model from its config, and giving it the weights in its files."""

from __future__ import annotations

import copy
import dataclasses
import os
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
from nbflow.models.settings import arguments_of, checked, config_of, flattened, labels_of
from nbflow.nn.initialisers import Initialiser, blank_weights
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
    counted = isinstance(classes, int | np.integer) and not isinstance(classes, bool)
    if classes is not None and not (counted and classes >= 0):
        raise misfit(f"classes is the number of classes, or 0 for no head, not {classes!r}")
    repository = Repository(name_or_folder, revision)
    stored = flattened(repository.json("config.json"))
    try:
        family = FAMILIES[supported("The model_type", stored.get("model_type"), list(FAMILIES))]
        config, arguments = config_of(family, stored, settings), arguments_of(family, stored)
        labels = labels_of(stored) if classes is None and arguments.get("classes") else []
        if labels or classes is not None:
            arguments["classes"] = len(labels) if classes is None else int(classes)
        with blank_weights():
            blank = family.model(config, **arguments)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"Cannot load {repository.name}. {error}") from None
    spread = checked("initializer_range", float, stored.get("initializer_range", 0.02))
    filled = _weights(blank, family, repository, None if classes is None else nn.normal(spread))
    model = copy.deepcopy(blank, {id(old): new for old, new in filled.items()})
    if labels:
        model.labels = labels
    return model


def _weights(
    blank: nn.Module, family: Family, repository: Repository, new_head: Initialiser | None
) -> dict[Variable, Tensor]:
    """For each variable of `blank`, one that starts from the file's values, or from `new_head`."""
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
            start = new_head(variable.sizes, 0, 0) if variable in dense else variable.initial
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
