"""Finding which key of a checkpoint belongs to which variable, where the two are named apart.

A trainer knows its variables only through its loss. Layers that no called module holds get keys
such as `weight` and `weight#2`, in the order in which they were made. So a trainer's file also
says how deep in the graph each variable is used, and which modules hold them under which paths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from nbflow.formats.checkpoint_file import Contents
from nbflow.ir.errors import FormatError, GraphError
from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import ordered
from nbflow.nn.keys import by_path
from nbflow.nn.module import Module, live_modules, walk
from nbflow.ops.core.tensor import Variable

Names = dict[str, str]
"""From keys in the file to keys here."""
Rename = Mapping[str, str] | Callable[[str], str]
Weights = Mapping[str, Variable]


def layout_of(weights: Weights, graph: Sequence[Value]) -> dict[str, Any]:
    """What a trainer's file says about its `weights` beside their keys."""
    return {"depths": _depths(weights, graph), "modules": _holders(weights)}


def for_trainer(contents: Contents, stored: set[str], weights: Weights, graph: Any) -> Names:
    """The keys of a trainer that was perhaps built in another order than the file's."""
    if "depths" not in contents.layout:
        return _by_labels(stored, weights)
    there, here = contents.layout["depths"], _depths(weights, graph)
    if there.keys() != here.keys():
        return {}
    places_there, places_here = _places(there), _places(here)
    if {p: len(k) for p, k in places_there.items()} != {p: len(k) for p, k in places_here.items()}:
        # The loss has changed, so that only the order of use can be compared.
        places_there, places_here = (_places(dict.fromkeys(keys, 0)) for keys in (there, here))
    names: Names = {}
    doubtful: Names = {}
    for place, keys in places_there.items():
        pairs = zip(keys, places_here[place], strict=True)
        (names if len(keys) == 1 else doubtful).update((a, b) for a, b in pairs if a != b)
    if any(weights[a].shape == weights[b].shape for a, b in doubtful.items()):
        raise FormatError(
            f"{contents.path} has layers that differ only in the order in which they were made, "
            "and this loss uses them in another order, so nothing was loaded.\n"
            f"If they were made in another order, pass rename={names | doubtful}.\n"
            "If only the formula has changed, pass rename={}. The layers of one Module need "
            "neither."
        )
    return names


def for_module(contents: Contents, stored: set[str], weights: Weights, whole: bool) -> Names:
    """The paths of a module, or of a dict, whose keys are not those of the file.

    With `whole`, the caller refuses a file that has more, so a doubt needs no error of its own.
    """
    if weights.keys() == stored:
        return {}
    known = [
        names
        for names in contents.layout.get("modules", ())
        if set(names.values()) == weights.keys()
        if all(_fits(contents, key, weights[path]) for key, path in names.items())
    ]
    if len(known) > 1 and not whole:
        raise FormatError(
            f"{contents.path} holds {len(known)} modules like this one, so nothing was loaded. "
            "Say which is meant with one of these:\n"
            + "".join(f"  rename={names}\n" for names in known[:4])
        )
    if known or weights.keys() <= stored:
        return known[0] if len(known) == 1 else {}
    numbered = any("#" in key for key in stored)  # then the names would be a guess
    return {} if numbered or not (whole or contents.notes) else _by_labels(stored, weights)


def asked_for(rename: Rename, stored: Collection[str]) -> Names:
    """What the user's `rename` does. A dict maps keys, or their starts up to a dot."""
    if callable(rename):
        names = {key: rename(key) for key in stored}
    elif isinstance(rename, Mapping):
        names = {}
        for old in sorted(rename, key=len):  # so that the longest start decides
            start = old if not old or old.endswith((".", "/")) else f"{old}."
            found = [key for key in stored if key == old or key.startswith(start)]
            if not found:
                raise FormatError(
                    f"rename= maps keys of the file to keys here, but the file has no {old!r}. "
                    f"It has {', '.join(sorted(stored)[:6])}{', ...' * (len(stored) > 6)}."
                )
            names |= {key: _joined(rename[old], key.removeprefix(old)) for key in found}
    else:
        raise GraphError(f"rename is a dict or a function of a key, not {rename!r}.")
    taken: Names = {}
    for key, new in names.items():
        if not isinstance(new, str):
            raise GraphError(f"rename has to give a key as text, but gives {new!r} for {key!r}.")
        if taken.setdefault(new, key) != key:
            raise GraphError(f"rename gives {new!r} for both {taken[new]!r} and {key!r}.")
    return names


def _joined(start: str, rest: str) -> str:
    if not start or not rest or start.endswith((".", "/")):
        return start + rest.removeprefix(".")
    return f"{start}.{rest.removeprefix('.')}"


def _fits(contents: Contents, key: str, variable: Variable) -> bool:
    return key not in contents.arrays or contents.arrays[key].shape == variable.shape


def _by_labels(stored: set[str], weights: Weights) -> Names:
    """Match by the variables' own names: an ONNX file's, or the keys of a file with no layout."""
    labelled, keys = by_path(weights.values()), {v: key for key, v in weights.items()}
    return {label: keys[v] for label, v in labelled.items()} if labelled.keys() == stored else {}


def _depths(weights: Weights, graph: Iterable[Value]) -> dict[str, int]:
    """For each key, in the order of first use, the longest chain of nodes up to a use of it."""
    keys = {variable.node: key for key, variable in weights.items()}
    chain, depths = dict[Node, int](), dict[str, int]()
    for node in ordered(graph):
        chain[node] = 1 + max((chain[x.node] for x in node.inputs), default=0)
        for key in (keys[x.node] for x in node.inputs if x.node in keys):
            depths[key] = max(depths.get(key, 0), chain[node])
            if len(node.inputs) == 1:  # such as a transpose, whose own use is what counts
                keys[node] = key
    return depths


def _places(depths: Mapping[str, int]) -> dict[tuple[str, int], list[str]]:
    """The keys that neither their name nor their depth tells apart, in the order of use."""
    places = defaultdict(list)
    for key, depth in depths.items():
        places[key.partition("#")[0], depth].append(key)
    return places


def _holders(weights: Weights) -> list[Names]:
    """The paths of the modules that hold all of `weights`, or that are part of no other holder."""
    keys = {variable: key for key, variable in weights.items()}
    holders: dict[int, tuple[Module, Names]] = {}
    for module in live_modules():
        held = Module.variables(module)
        if held and all(variable in keys for variable in held.values()):
            holders[id(module)] = module, {keys[v]: path for path, v in held.items()}
    inner = {id(part) for module, _ in holders.values() for path, part in walk(module) if path}
    found: list[Names] = []
    for number, (_, names) in holders.items():
        if (number not in inner or len(names) == len(keys)) and names not in found:
            found.append(names)
    return found
