"""Loads a folder's tokenizer, for the front end and for grammars. Imports no torch."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from radixserve.errors import LoadError, load_errors
from radixserve.models.config import transformers_config
from radixserve.models.files import read_json, read_text, refuse_pointer

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # The first that exists is used.
SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = "additional_chat_templates"


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """Load transformers' fast tokenizer.

    transformers reads files as plain UTF-8. A byte-order mark would fail its JSON parser, and in a chat
    template would become part of every prompt. So transformers is given clean copies of the files.
    """
    vocabulary = next((file for name in VOCABULARIES if (file := folder / name).is_file()), None)
    if not vocabulary:
        raise LoadError(f"{folder} has no tokenizer.json.")
    refuse_pointer(vocabulary)
    config = transformers_config(folder)
    with load_errors(f"Cannot load the tokenizer in {folder}"), tempfile.TemporaryDirectory() as scratch:
        clean = Path(scratch, "model")  # transformers names its copy of remote code after the folder.
        _mirror(folder, clean)
        try:
            return AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=trust_remote_code)
        except Exception:
            # transformers does not say which file it failed on. The vocabulary is too large to parse at every
            # start, so it is checked only here.
            if vocabulary.suffix == ".json":
                read_json(vocabulary)
            raise


def _mirror(folder: Path, clean: Path) -> None:
    """Fill `clean` with copies of the folder's text files without byte-order marks, and links to the rest."""
    clean.mkdir()
    for file in folder.iterdir():
        copy = clean / file.name
        if file.name in SETTINGS:
            copy.write_text(json.dumps(read_json(file)))
        elif file.name in ("tokenizer.json", "chat_template.jinja") or (
            folder.name == TEMPLATES and file.suffix == ".jinja"
        ):
            copy.write_text(read_text(file), "utf-8")
        elif file.name == TEMPLATES:
            _mirror(file, copy)
        else:
            copy.symlink_to(file.absolute())
