"""Pretrained models, each one file of `nn` layers. Start at `gpt2.py`. `__all__` is public.

`loading.py` fills a model from the files that `hub.py` fetches, `settings.py` reads its config, and
`generation.py` samples text.
"""

from nbflow.models.bert import BERT, BERTConfig
from nbflow.models.gpt2 import GPT2, GPT2Config
from nbflow.models.hub import tokenizer
from nbflow.models.images import prepare_images
from nbflow.models.llama import Llama, LlamaConfig
from nbflow.models.loading import load
from nbflow.models.resnet import ResNet, ResNetConfig
from nbflow.models.vit import ViT, ViTConfig

__all__ = [
    "BERT",
    "GPT2",
    "BERTConfig",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "ViT",
    "ViTConfig",
    "load",
    "prepare_images",
    "tokenizer",
]
