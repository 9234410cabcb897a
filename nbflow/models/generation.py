"""Generating text, with the keys and values of the earlier tokens kept on the device.

Every size is fixed, so nothing is compiled as the text grows. The cache has room for a power of two
of tokens, and a mask hides the places that are still empty. One step reads a piece of the prompt
into it, and another reads one token and gives the logits of the next.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from nbflow import nn, ops
from nbflow.ir.errors import FeedError, GraphError, NonFiniteError, ShapeError
from nbflow.ir.habits import misfit
from nbflow.ir.types import Array
from nbflow.models.transformer import SMALL, last_token, refuse_text
from nbflow.nn.module import walk
from nbflow.ops.core import seeds
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.feeds.conversion import as_array
from nbflow.runtime.session import Session, default_session

_PIECE = 32
"""How many tokens of a prompt are read at once."""
_LEAST_ROOM = 128

_decoders: weakref.WeakKeyDictionary[nn.Module, tuple[Any, Decoder]] = weakref.WeakKeyDictionary()
"""Each model's latest, with all that it was built for."""


class LanguageModel(nn.Module):
    """A model whose call takes a `cache`, and that can therefore `generate`."""

    config: Any
    classes: int | None
    context: int
    """How many tokens it can read."""
    tokens: nn.Embedding

    def add_head(self, features: int) -> None:
        """Make the last layer, unless there is to be none or the embeddings serve as it."""
        tied = self.classes is None and self.config.tie_word_embeddings
        outputs = self.config.vocab_size if self.classes is None else self.classes
        self.head = None
        if outputs and not tied:
            self.head = nn.Dense(features, outputs, bias=False, init=SMALL)

    def apply_head(self, x: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """The model's result, from its last hidden states."""
        if self.classes:
            x = last_token(x, tokens, mask, self.config.pad_token_id)
        if self.head:
            return self.head(x)
        return x @ self.tokens.weight.T if self.classes is None else x

    def generate(
        self,
        tokens: Any,
        steps: int,
        temperature: float = 0,
        top_k: int | None = None,
        seed: int | None = None,
        *,
        mask: Any = None,
        session: Session | None = None,
    ) -> Array:
        """`tokens` (batch, time), each row followed by `steps` more.

        At `temperature` 0 the likeliest token is taken. Otherwise one is drawn, from the `top_k`
        likeliest if that is given. `mask` is 0 for padding, which has to be on the left.

        >>> config = nf.models.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
        >>> nf.models.GPT2(config).generate([[1, 2, 3]], 4, temperature=0.8, seed=0).shape
        (1, 7)
        """
        if self.classes is not None:
            raise GraphError("This model has no head that predicts tokens, so it cannot generate.")
        _check_settings(steps, temperature, top_k)
        prompt, real = _checked_prompt(tokens, mask)
        (batch, time), total = prompt.shape, prompt.shape[1] + steps
        if total > self.context:
            raise ShapeError(
                f"This model reads at most {self.context} tokens, but the prompt has {time} and "
                f"{steps} more were asked for."
            )
        if not steps or not batch:
            return np.pad(prompt, [(0, 0), (0, steps)])
        random = seeds.generator() if seed is None else np.random.default_rng(seeds.checked(seed))
        room = max(_LEAST_ROOM, 2 ** math.ceil(math.log2(total)))
        text = np.pad(prompt, [(0, 0), (0, room - time)])
        real = np.pad(real, [(0, 0), (0, room - time)], constant_values=True)
        positions = np.clip(real.cumsum(1) - 1, 0, self.context - 1)
        decoder = _decoder_for(self, session or default_session(), batch, room)
        # A piece may reach past the prompt. Those places are written again before they are seen.
        for start in range(0, time - 1, _PIECE):
            decoder.read(self, text, positions, real, start, _PIECE)
        for end in range(time, total):
            logits = decoder.read(self, text, positions, real, end - 1, 1)
            text[:, end] = _choose(logits[:, 0], temperature, top_k, random)
        return text[:, :total].copy()


class Cache:
    """The keys and values of every layer, as one call of a model on `width` tokens sees them."""

    def __init__(self, stores: list[Variable], batch: int, width: int, room: int) -> None:
        self.positions = ops.placeholder((batch, width), "int64", "positions")
        self.places = ops.placeholder((width,), "int64", "places")
        """Where in the cache these tokens go."""
        self.real = ops.placeholder((batch, room), bool, "real")
        self.updates: dict[Variable, Tensor] = {}
        self._mask = self.real[:, None, None] & (ops.arange(room) <= self.places[:, None])
        self._stores, self._room = stores, room

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next layer's keys and values with these among them, and which each query may see."""
        return self._with(keys), self._with(values), self._mask

    def _with(self, new: Tensor) -> Tensor:
        if len(self.updates) == len(self._stores):
            batch, heads, _, depth = new.sizes
            empty = np.zeros((batch, heads, self._room, depth), new.dtype)
            self._stores.append(ops.variable(empty, new.dtype, "cache", trainable=False))
        store = self._stores[len(self.updates)]
        self.updates[store] = ops.scatter(store, np.s_[:, :, self.places], new)
        return self.updates[store]


class Decoder:
    """The compiled steps of one model, and the cache that they share."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._stores: list[Variable] = []
        self._steps: dict[int, tuple[Tensor, Cache, Any]] = {}

    def read(
        self, model: nn.Module, text: Array, positions: Array, real: Array, start: int, width: int
    ) -> Any:
        """Put `width` tokens of `text` into the cache. For a single one, give the logits too."""
        if width not in self._steps:
            batch, room = text.shape
            tokens = ops.placeholder((batch, width), "int64", "tokens")
            cache = Cache(self._stores, batch, width, room)
            logits = model(tokens, cache=cache)
            step = self._session.compile(logits if width == 1 else [], updates=cache.updates)
            self._steps[width] = tokens, cache, step
        tokens, cache, step = self._steps[width]
        places = np.arange(start, start + width)
        feeds = {tokens: text[:, places], cache.positions: positions[:, places]}
        return step(feeds | {cache.places: places, cache.real: real})


def _decoder_for(model: nn.Module, session: Session, batch: int, room: int) -> Decoder:
    """The earlier one, unless the sizes or the model have changed, as `add_lora` changes it."""
    parts = [
        (path, type(part), *map(_identity, vars(part).values()))
        if isinstance(part, nn.Module)
        else (path, part.node.serial)
        for path, part in walk(model)
    ]
    purpose = session, batch, room, parts
    if model not in _decoders or _decoders[model][0] != purpose:
        _decoders[model] = purpose, Decoder(session)
    return _decoders[model][1]


def _identity(attribute: Any) -> Any:
    if isinstance(attribute, list | tuple):
        return list(map(_identity, attribute))
    return attribute if isinstance(attribute, int | float | str) else id(attribute)


def _choose(logits: Array, temperature: float, top_k: int | None, random: Any) -> Any:
    """A token for each row. The largest logit plus Gumbel noise is a draw from their softmax."""
    if not np.isfinite(logits.max(1)).all():
        raise NonFiniteError("The model's logits hold NaN or infinity, so no token can be chosen.")
    if not temperature:
        return logits.argmax(1)
    if top_k is None or top_k >= logits.shape[1]:
        return (logits + temperature * random.gumbel(size=logits.shape)).argmax(1)
    best = np.sort(np.argpartition(logits, -top_k)[:, -top_k:])
    chosen = _choose(np.take_along_axis(logits, best, 1), temperature, None, random)
    return best[np.arange(len(best)), chosen]


def _check_settings(steps: Any, temperature: Any, top_k: Any) -> None:
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise misfit(f"steps is a whole number from 0 up, not {steps!r}")
    if not isinstance(temperature, int | float | np.number) or not 0 <= temperature < math.inf:
        raise misfit(f"temperature is a number from 0 up, not {temperature!r}")
    if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
        raise misfit(f"top_k is a whole number from 1 up, or None, not {top_k!r}")


def _checked_prompt(tokens: Any, mask: Any) -> tuple[Array, Array]:
    refuse_text(tokens)
    if isinstance(tokens, Tensor):
        raise misfit("generate runs at once, so it takes an array of token ids and not a tensor")
    if isinstance(tokens, list | tuple) and len({np.shape(row) for row in tokens}) > 1:
        raise ShapeError("The prompts differ in length. Pad them on the left, and pass mask=.")
    prompt = as_array(ops.placeholder((None, None), "int64", "tokens"), tokens)
    if prompt.ndim != 2 or not prompt.shape[1]:
        raise ShapeError(
            f"generate needs token ids of shape (batch, time), with at least one token in a row, "
            f"but they have the shape {prompt.shape}. For a single text, write [ids]."
        )
    if mask is not None and not np.isin(mask, (0, 1)).all():
        raise FeedError("The mask has to hold 1 for each token and 0 for padding.")
    real = np.ones(prompt.shape, bool) if mask is None else np.asarray(mask).astype(bool)
    if real.shape != prompt.shape:
        raise ShapeError(f"The mask has the shape {real.shape}, but the tokens {prompt.shape}.")
    if not real[:, -1].all():
        raise GraphError("A prompt ends with padding. To generate, pad on the left.")
    return prompt, real
