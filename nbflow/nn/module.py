"""`Module`, the base class of layers and models, and `Sequential`."""

from __future__ import annotations

import dataclasses
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self, SupportsIndex

import numpy as np

from nbflow.ir import origin
from nbflow.ir.graph import Value, next_serial
from nbflow.ir.habits import misfit, refusing, with_advice
from nbflow.ir.messages import lines_of, warn
from nbflow.ir.traversal import OlderThan, ordered
from nbflow.nn import copying
from nbflow.nn.summary import describe, members
from nbflow.ops.core.tensor import Variable
from nbflow.support import trees

copying.register()

_MODE = "The mode belongs to the run: pass training=True to nf.run. Trainer.fit does."
_SWITCHES = ("trainable", "requires_grad")

_callers: ContextVar[tuple[Module, ...]] = ContextVar("callers", default=())
_alive: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
_borrowed: weakref.WeakKeyDictionary[Module, list[Variable]] = weakref.WeakKeyDictionary()
"""The weights that a module's last call used, though the module does not hold them."""


class _Scoped(staticmethod):  # type: ignore[type-arg]
    """A `__call__` that runs in a scope of its own.

    It is a `staticmethod` only since IPython's autoreload updates the function inside one. It would
    miss that in a wrapper's closure, or put it in the wrapper's place.
    """

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        call = self.__func__
        if module is None:
            return call
        scoped = functools.update_wrapper(functools.partial(_call_in_scope, call), call)
        return types.MethodType(scoped, module)


def _call_in_scope(call: Callable[..., Any], module: Module, /, *args: Any, **options: Any) -> Any:
    """The scope is named after the module's attribute in its caller, and remembers the result."""
    callers = _callers.get()
    if callers and callers[-1] is module:  # through super()
        return call(module, *args, **options)
    kind, held = type(module).__name__, Module.variables(module)
    if callers:
        paths = (path for path, part in walk(callers[-1]) if part is module)
        scope = origin.Scope(next(paths, kind), kind)
    else:
        scope = origin.Scope(kind, kind)
        scope.paths = held
        for path, variable in held.items():
            variable.label = max(path, variable.label or "", key=lambda n: n.count("."))
    token, before = _callers.set((*callers, module)), OlderThan(next_serial())
    try:
        with origin.within(scope=(*origin.context().scope, scope)):
            scope.result = call(module, *args, **options)
    finally:
        _callers.reset(token)
    accounted = {*held.values(), *(part for _, part in walk([args, options]))}
    _borrowed[module] = [v for v in _weights_used(scope.result, before) if v not in accounted]
    return scope.result


def _weights_used(result: Any, before: OlderThan) -> list[Variable]:
    nodes = ordered((y for y in trees.flatten(result)[0] if isinstance(y, Value)), before)
    used = dict.fromkeys(x for node in nodes for x in node.inputs)
    return [x for x in used if isinstance(x, Variable) and x.trainable]


@refusing(
    {
        "parameters named_parameters state_dict trainable_variables trainable_weights weights "
        "get_weights": "net.variables() is a dict of them by path, nf.run of it gives their "
        "values, and nf.save(path, net) writes them. A Trainer finds them by itself.",
        "load_state_dict load_weights save_weights set_weights save": "Use nf.save(path, net) "
        "and nf.load(path, net), or session.assign(variable, array).",
        "train eval": _MODE,
        "to cuda cpu": 'The device belongs to the session: session.configure(backend="gpu").',
        "zero_grad": "Gradients are tensors of the graph, and do not add up. Leave this line out.",
        "compile fit evaluate predict": "Build a loss from net(x). nf.Trainer(loss, optimizer) "
        "then has fit, evaluate and predict.",
        "summary count_params": "print(net) lists its layers and counts their parameters, and "
        "nf.draw(net(x)) draws them.",
        "children named_children modules named_modules": "Layers are plain attributes, and a "
        "Sequential can be looped over. net.variables() has every weight by its path.",
        "apply": "For the first weights, give each layer init=, as in init=nn.he_normal.",
        "requires_grad_": "Use net.freeze() and net.unfreeze().",
        "register_buffer": "Keep an nf.variable(value, trainable=False) as an attribute.",
        "register_forward_hook": "nf.inspect(net(x)).outputs has the result of every layer, and "
        "nf.substitute replaces one.",
    }
)
class Module:
    """A layer or a model: keep variables and modules as attributes, and define `__call__`.

    Each call is a scope, named after the attribute that holds the module. The outermost module
    that is called names its variables by their paths.

    >>> class Residual(nn.Module):
    ...     def __init__(self, features):
    ...         self.inner = nn.Dense(features, features)
    ...
    ...     def __call__(self, x):
    ...         return x + self.inner(x)
    >>> list(Residual(3).variables())
    ['inner.weight', 'inner.bias']
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            cls.__call__ = _Scoped(cls.__call__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if (args or options) and cls.__init__ is object.__init__:
            raise misfit(f"{cls.__name__}() takes no arguments")
        # A dataclass loses its hash, or hashes its fields, after __init_subclass__ has run.
        if cls.__hash__ is None or dataclasses.is_dataclass(cls):
            cls.__hash__ = object.__hash__
        module = super().__new__(cls)
        _alive[id(module)] = module
        return module

    @_Scoped
    def __call__(self, *args: Any, **options: Any) -> Any:
        forward = getattr(self, "forward", None) or getattr(self, "call", None)
        if forward is None:
            raise NotImplementedError(f"{type(self).__name__} has to define __call__.")
        return forward(*args, **options)

    def variables(self) -> dict[str, Variable]:
        """Every variable once, by its attribute path, such as `layers.0.weight`.

        >>> nn.Dense(3, 2).variables()["weight"].shape
        (3, 2)
        """
        paths: dict[Variable, str] = {}
        for path, part in walk(self):
            if isinstance(part, Variable):
                paths.setdefault(part, path)
        return {path: variable for variable, path in paths.items()}

    def freeze(self) -> Self:
        """Have trainers that are made from now on leave its weights and statistics alone.

        >>> nn.Dense(3, 2).freeze().weight.trainable
        False
        """
        warn_of_borrowed(self, "frozen")
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        """Undo `freeze`, for the trainers that are made from now on.

        >>> nn.Dense(3, 2).freeze().unfreeze().weight.trainable
        True
        """
        return self._set_frozen(False)

    def __setattr__(self, name: str, value: Any) -> None:
        """`trainable = False` freezes, as in Keras. Other libraries' assignments get a warning."""
        if name in _SWITCHES and isinstance(value, int):
            (self.unfreeze if value else self.freeze)()
        elif (
            name == "training"
            and not hasattr(self, name)
            and origin.user_frame().f_locals.get("self") is not self  # else it is its own flag
        ):
            warn(f"Setting training on a {type(self).__name__} changes nothing. {_MODE}")
        elif isinstance(value, np.ndarray) and isinstance(vars(self).get(name), Variable):
            warn(
                f"An array has taken the place of the variable {name}, so it is not trained or "
                f"saved, and earlier calls still use the variable. To set its value, write "
                f"nf.default_session().assign(layer.{name}, array)."
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        warn_of_borrowed(self, "copied")
        return super().__reduce_ex__(max(int(protocol), 2))  # the older ones bypass __new__

    def __repr__(self) -> str:
        return "\n".join(describe(self, Module))

    def _attributes(self) -> Mapping[str, Any]:
        """What it holds by name, in slots too."""
        state: Any = object.__getstate__(self) or {}
        return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)

    def _set_frozen(self, frozen: bool) -> Self:
        for _, part in walk(self):
            if isinstance(part, Variable):
                part.frozen = frozen
            else:
                switches = (name for name in _SWITCHES if isinstance(vars(part).get(name), int))
                vars(part).update(dict.fromkeys(switches, not frozen))
        return self


def walk(
    part: Any, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Module | Variable]]:
    """The modules and variables in `part`, itself included, each with its attribute path."""
    seen = set() if seen is None else seen
    if isinstance(part, Module | Variable):
        yield path, part
    if isinstance(part, Module | Mapping | list | tuple) and id(part) not in seen:
        seen.add(id(part))
        for name, child in members(part._attributes() if isinstance(part, Module) else part):
            yield from walk(child, f"{path}.{name}" if path else str(name), seen)


def live_modules() -> list[Module]:
    """Every module that exists. A checkpoint notes which of them hold a trainer's variables."""
    return [module for ref in _alive.valuerefs() if (module := ref()) is not None]


def warn_of_borrowed(module: Module, action: str) -> None:
    """Warn if the module's call uses weights that `variables` cannot find, as in a lambda."""
    if borrowed := _borrowed[module] if module in _borrowed else _enclosed(module):
        held = set(Module.variables(module).values())
        if missed := [variable for variable in borrowed if variable not in held]:
            warn(
                f"This {type(module).__name__} uses weights that it does not hold, so they are "
                f"not {action}:\n{lines_of(missed[:6])}\nKeep their layer as an attribute of a "
                "Module, and not only inside a function."
            )


def _enclosed(module: Module) -> list[Variable]:
    """For a module that has not been called yet, the weights in the closures of its functions."""
    attributes = [
        a for _, x in walk(module) if isinstance(x, Module) for a in x._attributes().values()
    ]
    held = [f for a in attributes for f in (a if isinstance(a, list | tuple) else [a])]
    cells = [
        cell for f in held if isinstance(f, types.FunctionType) for cell in f.__closure__ or ()
    ]
    # The referents of a cell are its contents, or nothing while it is still empty.
    found = walk([x for x in gc.get_referents(*cells) if not _holds(x, module)])
    return [x for _, x in found if isinstance(x, Variable) and x.trainable]


def _holds(outer: Any, module: Module) -> bool:
    return any(part is module for _, part in walk(outer))


class _Slice(list[Any]):
    """Some of a `Sequential`'s layers. They keep their numbers, and so their paths."""

    def __init__(self, layers: Iterable[Any], numbers: Iterable[int]) -> None:
        super().__init__(layers)
        self.numbers = list(numbers)


class Sequential(Module):
    """Applies modules and functions one after the other. It can be indexed, sliced and looped over.

    >>> net = nn.Sequential(nn.Dense(4, 8), nf.relu, nn.Dense(8, 2))
    >>> len(net), net[-1].weight.shape, net[:2](nf.ones((1, 4))).shape
    (3, (8, 2), (1, 8))
    """

    @functools.partial(with_advice, advice={"name": "A model is named after its Python name."})
    def __init__(self, *layers: Any) -> None:
        if len(layers) == 1 and isinstance(layers[0], Iterable) and not callable(layers[0]):
            (given,) = layers
            if not isinstance(given, str | Value):
                layers = tuple(given.values() if isinstance(given, Mapping) else given)
        self.layers: list[Any] = list(map(_checked_layer, layers))

    @functools.partial(with_advice, advice={"training": _MODE})
    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def append(self, layer: Callable[..., Any]) -> Self:
        """Put a layer at the end, for the calls from now on.

        >>> len(nn.Sequential(nn.Dense(4, 8)).append(nf.relu))
        2
        """
        self.layers.append(_checked_layer(layer))
        return self

    add = append

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[index]
        part = Sequential()
        part.layers = _Slice(self.layers[index], [n for n, _ in members(self.layers)][index])
        return part

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        self.layers[index] = _checked_layer(layer)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True


def _checked_layer(layer: Any) -> Any:
    if isinstance(layer, type) and issubclass(layer, Module):
        problem, remedy = f"the class {layer.__name__}", f"Make a layer: {layer.__name__}(...)."
    elif isinstance(layer, str):
        problem, remedy = f"the text {layer!r}", "Pass the function itself, such as nf.relu."
    elif isinstance(layer, Value):
        problem, remedy = "a tensor", "Leave the input out, and call the result: net(x)."
    elif isinstance(layer, list | tuple):
        problem, remedy = f"a {type(layer).__name__} among them", "Unpack it with a * in front."
    elif not callable(layer):
        problem, remedy = repr(layer), ""
    else:
        return layer
    raise misfit(f"Sequential takes layers and functions, but was given {problem}", remedy)
