"""How a textbook writes each op and its local rule.

The real rules are the ops' own, and give every number that is shown. They guard against overflow
and NaN in ways that would hide the idea, so these are written apart, and a test compares the two.
`g` is the gradient that arrives at the result `y`, and `a` and `b` are the operands.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from nbflow.viz.graph.outline.outline import Item

RULES: dict[str, tuple[str, ...]] = {
    # op: (its value, the share of each operand)
    "add": ("a + b", "g", "g"),
    "subtract": ("a - b", "g", "-g"),
    "multiply": ("a * b", "g * b", "g * a"),
    "divide": ("a / b", "g / b", "-g * a / b**2"),
    "power": ("a**b", "g * b * a**(b - 1)", "g * y * log(a)"),
    "matmul": ("a @ b", "g @ b.T", "a.T @ g"),
    "negative": ("-a", "-g"),
    "square": ("a**2", "g * 2 * a"),
    "sqrt": ("sqrt(a)", "g / (2 * y)"),
    "abs": ("abs(a)", "g * sign(a)"),
    "exp": ("exp(a)", "g * y"),
    "log": ("log(a)", "g / a"),
    "sin": ("sin(a)", "g * cos(a)"),
    "cos": ("cos(a)", "-g * sin(a)"),
    "tanh": ("tanh(a)", "g * (1 - y**2)"),
    "sigmoid": ("sigmoid(a)", "g * y * (1 - y)"),
    "softplus": ("softplus(a)", "g * sigmoid(a)"),
    "relu": ("relu(a)", "g * (a > 0)"),
    "sum": ("sum(a)", "g * ones_like(a)"),
    "mean": ("mean(a)", "g * ones_like(a) / size(a)"),
    "softmax_cross_entropy": (
        "softmax_cross_entropy(a, b)",
        "g * (softmax(a) - one_hot(b)) / len(a)",
    ),
}

_LETTER = re.compile(r"(\w\()?\b([abgy])\b(?=(\)?))")
_ATOM = re.compile(r"[\w.]+(\[[^][]*\]|\([^()]*\))?|\[.*\]")


def rules_of(item: Item) -> tuple[str, ...]:
    """The entry for `item`, or nothing if it is not the textbook's case."""
    node = item.values[0].node
    name, xs = node.op.name, node.inputs
    unusual = (
        item.whole_call
        or node.attrs.get("beta", 1) != 1
        or (name == "matmul" and any(x.ndim != 2 for x in xs))
        or (name in ("sum", "mean") and node.outputs[0].ndim > 0)
        or (name == "softmax_cross_entropy" and (xs[0].ndim, xs[1].ndim) != (2, 1))
    )
    return () if unusual else RULES.get(name, ())


def filled(rule: str, texts: Mapping[str, str]) -> str:
    """`rule` with a name or a number for each letter, in brackets where it needs them."""

    def text(found: re.Match[str]) -> str:
        call, letter, closing = found.groups("")
        bare = rule == letter or (call and closing) or _ATOM.fullmatch(texts[letter])
        return call + (texts[letter] if bare else f"({texts[letter]})")

    return _LETTER.sub(text, rule)
