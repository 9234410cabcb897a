"""Errors for calls written in PyTorch's or Keras's way, which give nbflow's spelling.

`with_advice` serves keyword arguments, `refusing` the attributes of a class, and `no_such_name`
those of a module. The advice itself stands with the function, class or module that it is about.
"""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from nbflow.ir import origin
from nbflow.ir.errors import ArgumentError, SpellingError

_Class = TypeVar("_Class")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_SYNONYMS = {
    "a_max": "max",
    "a_min": "min",
    "alpha": "negative_slope",
    "axis": "dim dims",
    "bias": "use_bias",
    "depth": "num_classes",
    "eps": "epsilon",
    "features": "embed_dim embedding_dim normalized_shape num_channels num_features output_dim",
    "groups": "num_groups",
    "heads": "num_heads",
    "hidden": "hidden_size",
    "inputs": "in_channels in_features input_size",
    "keepdims": "keepdim",
    "lr": "learning_rate",
    "outputs": "out_channels out_features",
    "scale": "scale_factor",
    "size": "kernel_size pool_size",
    "stride": "strides",
    "tokens": "input_dim num_embeddings",
}
"""For a parameter of nbflow's, other libraries' names for it."""

_UNLIKE_PYTORCH = {
    "max": "It gives only the values; nf.argmax gives the positions.",
    "min": "It gives only the values; nf.argmin gives the positions.",
    "sort": "It gives only the values; nf.argsort gives the positions.",
    "split": "A number is the count of the parts, not their size.",
    "std": "PyTorch's default is ddof=1 here.",
    "var": "PyTorch's default is ddof=1 here.",
}
"""Functions that would mislead if they took PyTorch's `dim=`, since they follow NumPy."""


_KEYWORDS = {
    "from_logits": "Give logits to softmax_cross_entropy, probabilities to the categorical one.",
    "inplace": "Leave it out: the compiler reuses memory by itself.",
    "requires_grad": "Leave it out: nf.grad works for any float tensor, and variables train.",
    "training": "The mode belongs to the run: pass training=True to nf.run. Trainer.fit does.",
}
"""Remedies for keywords that no function has."""

_FUNCTIONS = {
    "dropout": "Name the share that is kept: PyTorch's dropout(x, p) is keep_prob=1 - p.",
    "flatten": "It keeps the first axis, as PyTorch's flatten(x, 1) does.",
    "transpose": "To exchange two axes, write nf.swapaxes(x, a, b).",
    **dict.fromkeys(["ones", "reshape", "zeros"], "A shape is one tuple, such as (2, 3)."),
}
"""Remedies for any call of these ops that does not fit."""


def with_advice(function: _Function, advice: Mapping[str, str] | None = None) -> _Function:
    """`function`, which now takes synonyms of its keywords and explains a call that does not fit.

    `advice` has a remedy for each foreign keyword, and under "" one for every misfit.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # raised by the body
                raise
        return function(*args, **_respelled(function, args, options, advice or {}))

    return cast(_Function, call)


def _respelled(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    options: dict[str, Any],
    advice: Mapping[str, str],
) -> dict[str, Any]:
    """`options` under the function's own names. Raises if the call does not fit even then."""
    signature, name = inspect.signature(function), function.__name__
    own = [each for each in signature.parameters if each != "self"]
    if "self" in signature.parameters:
        name = type(args[0]).__name__ + ("" if name.startswith("__") else f".{name}")
    meant = {other: ours for ours in own for other in _SYNONYMS.get(ours, "").split()}
    if "dim" in options and name in _UNLIKE_PYTORCH:
        raise misfit(f"{name} follows NumPy, and takes axis= for dim=", _UNLIKE_PYTORCH[name])
    respelled: dict[str, Any] = {}
    for key, value in options.items():
        ours = meant.get(key, key)
        respelled[key if ours in options or ours in respelled else ours] = value
    try:
        signature.bind(*args, **respelled)
    except TypeError as error:
        unknown = [key for key in respelled if key not in own]
        problem = f"it has no argument {unknown[0]}" if unknown else str(error)
        remedies = [{**_KEYWORDS, **advice}.get(key) or _nearest(key, own) for key in unknown]
        remedies.append(advice.get("", _FUNCTIONS.get(name, "")))
        if not (args or options) and function.__module__.startswith("nbflow.ops"):
            remedies = [f"To pass the function itself, as to a Sequential, write nf.{name}."]
        usage = f"{name}{inspect.Signature([_bare(signature.parameters[each]) for each in own])}"
        usage = usage.replace("Ellipsis", "...")
        raise misfit(f"This call does not fit {usage}: {problem}", *remedies) from None
    return respelled


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    """`parameter` without its annotation, and without the address of a function as its default."""
    hidden = callable(parameter.default) and parameter.default is not parameter.empty
    return parameter.replace(
        annotation=parameter.empty, default=... if hidden else parameter.default
    )


def _nearest(name: str, known: Iterable[str]) -> str:
    by_lower_case = {each.lower(): each for each in known if not each.startswith("_")}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, cutoff=0.8)
    return f"Did you mean {by_lower_case[close[0]]}?" if close else ""


def misfit(problem: str, *remedies: str | None) -> ArgumentError:
    """The error for a call with wrong arguments: the problem, the user's line, and the remedies."""
    return ArgumentError(_at_the_line(problem, *remedies))


def _at_the_line(problem: str, *remedies: str | None) -> str:
    lines = [f"{problem}.", f"  {origin.current()}", *remedies]
    return "\n".join(dict.fromkeys(filter(None, lines)))


def no_such_name(
    owner: str, name: str, advice: Mapping[str, str], known: Iterable[str] = ()
) -> AttributeError:
    """The error for a module's `__getattr__`. A key of `advice` lists names, with spaces."""
    problem = f"module {owner!r} has no attribute {name!r}"
    listed = (remedy for names, remedy in advice.items() if name in names.split())
    remedy = next(listed, None) or _nearest(name, known)
    return _misspelled(problem, remedy) if remedy else AttributeError(problem)


def _misspelled(problem: str, remedy: str) -> SpellingError:
    error = SpellingError(_at_the_line(problem, remedy))
    error.remedy = remedy
    return error


class _Refused:
    """An attribute that raises. A `__getattr__` would slow down every other attribute."""

    def __init__(self, name: str, remedy: str) -> None:
        self._name, self._remedy = name, remedy

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._name in getattr(instance, "__dict__", ()):
            return vars(instance)[self._name]
        # For the class too, or a dataclass would take this for the default of a field.
        raise self._error(owner or type(instance))

    def __set__(self, instance: object, value: Any) -> None:
        if not hasattr(instance, "__dict__"):
            raise self._error(type(instance))
        vars(instance)[self._name] = value

    def _error(self, owner: type) -> SpellingError:
        public = next(cls for cls in owner.__mro__ if not cls.__name__.startswith("_"))
        problem = f"{public.__name__} has no attribute {self._name!r}"
        return _misspelled(problem, self._remedy)


def refusing(advice: Mapping[str, str]) -> Callable[[type[_Class]], type[_Class]]:
    """A class decorator that answers other libraries' attributes. A key lists names, with spaces.

    `hasattr` is false for them, and a subclass or an instance may still have its own of that name.
    """

    def decorate(cls: type[_Class]) -> type[_Class]:
        for names, remedy in advice.items():
            for name in names.split():
                setattr(cls, name, _Refused(name, remedy))
        cls.__dir__ = _without_refused  # type: ignore[method-assign,assignment]
        return cls

    return decorate


def _without_refused(instance: object) -> list[str]:
    """What `dir` gives, so that completion does not offer what would be refused."""
    found = {
        name: inspect.getattr_static(instance, name, None) for name in object.__dir__(instance)
    }
    return [name for name, attribute in found.items() if not isinstance(attribute, _Refused)]
