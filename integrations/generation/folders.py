"""Finds the files of a language model, in a folder or in a repository of the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...runtime.errors import FileError
from ...runtime.files import FilePath

_CONFIGS = ("genai_config.json", "generation_config.json", "config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_DECODERS = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx")
_EXPORT = "export one with `optimum-cli export onnx`, or with onnxruntime-genai's builder"


@dataclass(frozen=True)
class Folder:
    """`settings` are those of all its configurations. Only a model such as T5 has an `encoder`."""

    tokenizer: Path
    decoder: Path
    encoder: Path | None
    settings: dict[str, Any]


class _Disk:
    """Files by their paths. Where the user names a model, its tokenizer may be one folder up, as for onnx/."""

    def __init__(self, source: str) -> None:
        if not os.path.exists(source):
            raise FileError(f"there is no folder {source!r}; for a repository of the Hub, write hf://OWNER/REPO")
        self.start = Path(source).absolute().as_posix()
        self.names_a_model = os.path.isfile(source)

    def find(self, name: str) -> Path | None:
        return Path(name) if os.path.isfile(name) else None

    def find_model(self, name: str) -> Path | None:
        return self.find(name)


class _Repository:
    """The same, by paths within a repository."""

    def __init__(self, address: str) -> None:
        from .. import hub

        self._hub = hub
        self._uri = hub.parse_address(
            address, f"{address!r} must be hf://OWNER/REPO, with a folder or an .onnx if need be"
        )
        self._revision = self._uri.revision
        self.start = self._uri.path_in_repo.strip("/")
        self.names_a_model = self.start.endswith(".onnx")

    def find(self, name: str) -> Path | None:
        try:
            path = self._hub.download(self._uri, name, self._revision)
        except self._hub.AbsentFileError:
            return None
        self._revision = self._hub.commit_of(path, name)
        return Path(path)

    def find_model(self, name: str) -> Path | None:
        return self.find(name) and Path(self._hub.download_model(self._uri, name, self._revision))


def open_folder(source: FilePath) -> Folder:
    """`source` is a folder, or one model in it."""
    source = os.fspath(source)
    files = _Repository(source) if source.startswith("hf://") else _Disk(source)
    base = posixpath.dirname(files.start) if files.names_a_model else files.start
    for home in dict.fromkeys([base, posixpath.dirname(base) if posixpath.basename(base) == "onnx" else base]):
        if tokenizer := files.find(posixpath.join(home, "tokenizer.json")):
            break
    else:
        raise FileError(f"{source!r} has no tokenizer.json; save the model's tokenizer beside it with save_pretrained")
    for name in _TOKENIZER_FILES:
        files.find(posixpath.join(home, name))
    configs = [path for name in _CONFIGS if (path := files.find(posixpath.join(home, name)))]
    if not configs:
        raise FileError(f"{source!r} has neither a config.json nor a genai_config.json; {_EXPORT}")
    settings = _merged(map(_read_config, configs))

    listed = settings.get("decoder", {}).get("filename") if isinstance(settings.get("decoder"), dict) else None
    names = [posixpath.basename(listed)] if isinstance(listed, str) else list(_DECODERS)
    for name in [files.start] if files.names_a_model else [posixpath.join(base, name) for name in names]:
        if decoder := files.find_model(name):
            break
    else:
        raise FileError(f"{source!r} has no {'such model' if files.names_a_model else ' or '.join(names)}; {_EXPORT}")
    if not settings.get("is_encoder_decoder"):
        return Folder(tokenizer.parent, decoder, None, settings)
    encoder_name = decoder.name.replace("decoder_model_merged", "encoder_model")
    if encoder_name == decoder.name:
        raise FileError(f"{source!r} is half of a model; name its folder, or its decoder_model_merged.onnx")
    if not (encoder := files.find_model(posixpath.join(posixpath.dirname(name), encoder_name))):
        raise FileError(f"{source!r} has no {encoder_name}; {_EXPORT}")
    return Folder(tokenizer.parent, decoder, encoder, settings)


def _read_config(path: Path) -> dict[str, Any]:
    """What the builder, or a model that also sees, keeps one level down comes to the top."""
    try:
        config = json.loads(path.read_bytes())
        return {**config, **config.get("text_config", {}), **config.get("model", {})}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise FileError(f"cannot read {os.fspath(path)!r} as a model's configuration: {error}") from None


def _merged(configs: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The first that has a setting decides it."""
    return {key: value for config in reversed([*configs]) for key, value in config.items() if value is not None}
