"""Finds a model's files, in a folder or on the hub. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from radixserve.errors import LoadError, load_errors

METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def fetch_metadata(model: str) -> Path:
    """The folder with a model's configs and tokenizer. For a hub id, only those are downloaded."""
    folder = _fetch(model, METADATA)
    if not (folder / "config.json").is_file():
        raise LoadError(f"{model} has no config.json. Give a model in the Hugging Face layout.")
    return folder


def fetch_weights(model: str, metadata: Path) -> list[Path]:
    """The paths of the model's safetensors files. For a hub id, this downloads those files and no others."""
    index = read_json(metadata / WEIGHTS_INDEX).get("weight_map") or {}
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise LoadError(f"weight_map in {metadata / WEIGHTS_INDEX} must give each tensor's file by name.")
    names = sorted(set(index.values())) or [WEIGHTS]
    # A hub snapshot's folder is named for its commit. Asking for that commit keeps the weights in step with
    # the metadata, even if the repository has changed since.
    folder = _fetch(model, names, revision=metadata.name)
    if missing := [name for name in names if not (folder / name).is_file()]:
        if not index and any(folder.glob("model*-of-*.safetensors")):
            raise LoadError(f"{model} has shards, but lacks {WEIGHTS_INDEX}, which lists them. Download it.")
        raise LoadError(
            f"{model} lacks {', '.join(missing)}. Weights must be complete, and in safetensors: finish the "
            "download, or convert them."
        )
    for name in names:
        refuse_pointer(folder / name)
    return [folder / name for name in names]


def refuse_pointer(file: Path) -> None:
    """Refuse a Git LFS pointer: the few lines that a clone without Git LFS has in place of a large file."""
    with load_errors(f"Cannot read {file}"), file.open("rb") as content:
        start = content.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise LoadError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository, or "
            "give the model's hub id."
        )


def read_text(file: Path) -> str:
    """A UTF-8 file's text, without any byte-order mark."""
    refuse_pointer(file)
    with load_errors(f"{file} is not in UTF-8, or was not downloaded whole"):
        return file.read_text("utf-8-sig")


def read_json(file: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    if not file.exists():
        return {}
    refuse_pointer(file)
    with load_errors(f"{file} is not valid JSON, or was not downloaded whole"):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict):
        raise LoadError(f"{file} must hold a JSON object.")
    return content


def text_name(name: str) -> str:
    """The name that a tensor or a module would have if the model had no vision tower."""
    return name.replace("language_model.", "", 1)


def _fetch(model: str, patterns: list[str], revision: str | None = None) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    with load_errors(f"{model} is not a folder, and the hub did not give it"):
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
        )
