"""The files of a model, from a folder or from the Hugging Face hub. None of them is ever run."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from nbflow.formats.tensor_file import StoredTensor, TensorFile
from nbflow.ir.errors import FormatError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WEIGHTS = "model.safetensors"


class Repository:
    """A folder in the hub's layout, or else a name on the hub."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(name_or_folder), revision
        path = Path(self.name).expanduser()
        self._folder = path if path.is_dir() else None
        if path.is_file():
            raise FormatError(f"{path} is a file. Give the folder that has it and config.json.")
        if not self._folder and not (
            name_or_folder == self.name and _HUB_NAME.fullmatch(self.name)
        ):
            raise FileNotFoundError(f"There is no folder {self.name}.")

    def find(self, *names: str) -> Path | None:
        """The first of these files that it has. A cached one is used without asking the hub."""
        if self._folder:
            return next((path for name in names if (path := self._folder / name).is_file()), None)
        hub, errors = _needed("huggingface_hub"), _needed("huggingface_hub.errors")
        for name in names:
            cached = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if isinstance(cached, str):
                return self._pinned(Path(cached))
        for name in names:
            try:
                return self._pinned(
                    Path(hub.hf_hub_download(self.name, name, revision=self._revision))
                )
            except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
                answered = not isinstance(error, errors.LocalEntryNotFoundError)
                if answered and isinstance(error, errors.EntryNotFoundError):
                    continue
                raise FileNotFoundError(
                    f"{self.name} is not a folder, and the Hugging Face hub does not give its "
                    f"{name}:\n{error}"
                ) from None
        return None

    def file(self, name: str) -> Path:
        """The path of a file that it has to have."""
        if (path := self.find(name)) is None:
            raise FormatError(f"{self.name} has no {name}.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """The contents of one of its JSON files."""
        path = self.file(name)
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise FormatError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(contents, dict):
            raise FormatError(f"{path} has to hold a JSON object.")
        return contents

    def tensors(self) -> dict[str, StoredTensor]:
        """Its weights by key, from one file or from shards. Nothing is read yet."""
        path = self.find(_WEIGHTS, f"{_WEIGHTS}.index.json")
        if path is None:
            raise FormatError(
                f"{self.name} has no {_WEIGHTS}. nbflow reads only safetensors, since loading a "
                "pickle such as pytorch_model.bin can run code. transformers' save_pretrained "
                "converts a model that you trust."
            )
        if path.name == _WEIGHTS:
            return TensorFile(path).tensors()
        tensors: dict[str, StoredTensor] = {}
        for shard in sorted(set(self.json(path.name).get("weight_map", {}).values())):
            if Path(shard).name != shard:
                raise FormatError(f"{path} names the shard {shard!r}, which is not beside it.")
            tensors |= TensorFile(self.file(shard)).tensors()
        return tensors

    def _pinned(self, path: Path) -> Path:
        """`path`. Later files come from the same commit, which names its folder in the cache."""
        self._revision = path.parent.name
        return path


def tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Any:
    """A model's `tokenizers.Tokenizer`. It neither pads nor truncates until it is told to.

    >>> nf.models.tokenizer("openai-community/gpt2").encode("Hello world").ids  # doctest: +SKIP
    [15496, 995]
    """
    library = _needed("tokenizers")
    path = Repository(name_or_folder, revision).file("tokenizer.json")
    try:
        found = library.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise FormatError(f"{path} is not a tokenizer's file: {error}") from None
    found.no_padding()
    found.no_truncation()
    return found


def _needed(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed.\n"
            'Install the models extra: run pip install ".[models]" in your clone of nbflow.',
            name=package,
        ) from None
