"""Finds a model's files, in a folder or on the hub. Imports no torch."""

import json
import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from radixserve.errors import LoadError, load_errors
from radixserve.models import hub

log = logging.getLogger(__name__)

METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]  # what is downloaded before the weights
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # The first that exists is used.
SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
# A downloaded model is completed if its commit has one of these files. It can do without the other metadata.
WANTED = (*SETTINGS, "generation_config.json", "chat_template.jinja", "tokenizer.json", "tokeniz*.py")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def fetch_metadata(model: str, commit: str | None = None) -> Path:
    """The folder with a model's configs and tokenizer. For a hub id, only those are downloaded.

    The path has no symbolic links, so it keeps its meaning if a link such as `latest` moves on.
    """
    folder = Path(model).expanduser()
    folder = folder.resolve() if folder.is_dir() else _fetch_snapshot(model, commit)
    if not (folder / "config.json").is_file():
        raise LoadError(f"{model} has no config.json. Give a model in the Hugging Face layout.")
    return folder


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """The paths of the safetensors files in the model's folder. A hub model's missing ones are downloaded."""
    names = weight_names(folder)
    if (commit := hub.commit_of(model, folder)) and not all((folder / name).is_file() for name in names):
        hub.download(model, names, commit)
    if missing := [name for name in names if not (folder / name).is_file()]:
        if names == [WEIGHTS] and any(folder.glob("model*-of-*.safetensors")):
            raise LoadError(f"{model} has shards, but lacks {WEIGHTS_INDEX}, which lists them. Download it.")
        raise LoadError(
            f"{model} lacks {', '.join(missing)}. Weights must be complete, and in safetensors: finish the "
            "download, or convert them."
        )
    for name in names:
        refuse_pointer(folder / name)
    return [folder / name for name in names]


def weight_names(folder: Path) -> list[str]:
    """The names of the safetensors files that the folder should have."""
    index = read_json(folder / WEIGHTS_INDEX).get("weight_map") or {}
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise LoadError(f"weight_map in {folder / WEIGHTS_INDEX} must give each tensor's file by name.")
    return sorted(set(index.values())) or [WEIGHTS]


def vocabulary_file(folder: Path) -> Path | None:
    return next((file for name in VOCABULARIES if (file := folder / name).is_file()), None)


def tokenizer_files(folder: Path) -> list[Path]:
    """The files that transformers may read to load the folder's tokenizer. They include config.json."""
    patterns = *SETTINGS, *VOCABULARIES, *TEMPLATES, "tokenizer.*.json", "merges.txt"
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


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


def _fetch_snapshot(model: str, commit: str | None) -> Path:
    """A hub model's folder. Only a model that is not downloaded yet waits for a slow hub, or needs one."""
    with load_errors(f"Cannot read the downloads of {model}"):
        downloaded = next(filter(_can_start, hub.snapshots(model, commit)), None)
    if not downloaded:
        return hub.download(model, METADATA, commit)
    if commit:
        return downloaded
    try:
        latest, names = hub.latest_commit(model)
        wanted = [name for name in names if "/" not in name and any(fnmatch(name, each) for each in WANTED)]
        if latest != downloaded.name or not all((downloaded / name).is_file() for name in wanted):
            return hub.download(model, METADATA, None)
    except LoadError as error:
        log.warning("Using the downloaded commit %s of %s. %s", downloaded.name, model, error)
    return downloaded


def _can_start(folder: Path) -> bool:
    needed = "config.json", *weight_names(folder)
    return bool(vocabulary_file(folder)) and all((folder / name).is_file() for name in needed)
