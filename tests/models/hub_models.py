"""Small random models that `transformers` writes, and its results to compare with."""

import functools

import numpy as np
import pytest

TOKENS = np.random.default_rng(0).integers(1, 60, (2, 7))
MASK = np.array([[1] * 7, [1] * 4 + [0] * 3])
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype("float32")

_TEXT = {"vocab_size": 60, "bos_token_id": None, "eos_token_id": None}
_STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES = {
    "GPT2": _TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 70},
    "Llama": _TEXT | _STACK | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "Bert": _TEXT | _STACK | {"num_attention_heads": 2},
    "ViT": _STACK | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]},
}


@functools.cache
def libraries():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.set_num_threads(1)  # its threads spin, which is very slow on a busy machine
    transformers.logging.disable_progress_bar()
    return torch, transformers


def written(folder, architecture, save=None, **settings):
    """A model whose every weight, norms' and biases' too, is random. It is saved to `folder`."""
    torch, transformers = libraries()
    kind = getattr(transformers, architecture)
    (sizes,) = (sizes for family, sizes in SIZES.items() if architecture.startswith(family))
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | settings)).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("_var") else tensor.normal_(std=0.3)
    model.save_pretrained(folder, **save or {})
    return model


def their_output(model, inputs, **more):
    torch, _ = libraries()
    with torch.no_grad():
        return model(torch.tensor(inputs), **{k: torch.tensor(v) for k, v in more.items()})[
            0
        ].numpy()


def their_text(model, tokens, steps, mask=None):
    """Greedy, and without an end at any token."""
    torch, _ = libraries()
    model.generation_config.eos_token_id = None
    mask = torch.tensor(np.ones_like(tokens) if mask is None else mask)
    options = {"max_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    return model.generate(torch.tensor(tokens), attention_mask=mask, **options).numpy()
