"""Telling whether a folder still has the model that was loaded, and keeping a loaded model apart from it."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from radixserve import LLM, LoadError, SamplingParams, llm
from radixserve.engine.peers import Peers
from radixserve.models import identity, tokenizer
from radixserve.models.identity import ModelChanged, identify, sample_weights
from tests import checkpoints


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def retrain(folder, name="model.safetensors"):
    """Replace a file of weights by one of the same size and time, in which one tensor differs."""
    file, new = Path(folder, name), Path(folder, "new")
    tensors, before = load_file(file), file.stat()
    tensors[min(tensors)] += 0.25
    save_file(tensors, new, {"format": "pt"})
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert new.stat().st_size == before.st_size
    new.replace(file)


def append(name):
    def change(folder):
        with (folder / name).open("a") as file:
            file.write(" ")

    return change


METADATA = "config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"
CHANGES = [
    ("model.safetensors", retrain),
    ("model.safetensors", lambda folder: (folder / "model.safetensors").unlink()),
    ("added_tokens.json", lambda folder: (folder / "added_tokens.json").write_text("{}")),
    *((name, append(name)) for name in METADATA),
]


@pytest.mark.parametrize(("name", "change"), CHANGES)
def test_a_changed_file_is_named_and_changes_the_digest(folder, name, change):
    first = identify(str(folder))
    change(folder)
    with pytest.raises(ModelChanged, match=f"changed since the start: {name}\\. "):
        first.check()
    assert identify(str(folder)).digest != first.digest


def test_weights_that_arrive_after_the_start_are_a_change(folder):
    partial = (folder / "model.safetensors").rename(folder / "partial")
    first = identify(str(folder))
    partial.rename(folder / "model.safetensors")
    with pytest.raises(ModelChanged):
        first.check()


def test_every_shard_counts(tmp_path):
    checkpoints.save(checkpoints.random_model("qwen3"), tmp_path, max_shard_size="100KB")
    for shard in tmp_path.glob("*.safetensors"):
        first = identify(str(tmp_path))
        retrain(tmp_path, shard.name)
        with pytest.raises(ModelChanged, match=shard.name):
            first.check()


def test_large_weights_are_only_sampled_and_their_time_shows_an_edit_between_samples(folder, monkeypatch):
    os.truncate(file := folder / "model.safetensors", 100 * 10**9)  # The file is sparse.
    os.utime(file, (0, 0))
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: sizes.append(arguments[1]) or pread(*arguments))
    first = identify(str(folder))
    assert 0 < sum(sizes) < 5 * 10**6
    with file.open("r+b") as content:
        content.seek(2 * identity.BLOCK_BYTES)
        content.write(b"edited")
    with pytest.raises(ModelChanged):
        first.check()


def test_a_copy_a_trainers_state_and_a_config_saved_again_are_the_same_model(folder, tmp_path):
    first = identify(str(folder))
    for name in ("trainer_state.json", "optimizer.safetensors", "log.txt"):
        (folder / name).write_text("{}")
    (folder / "config.json").write_bytes((folder / "config.json").read_bytes())
    first.check()
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert identify(str(copy)).digest == first.digest


def test_a_link_that_moves_on_leaves_the_model_in_its_first_folder(folder, tiny, tmp_path):
    (latest := tmp_path / "latest").symlink_to(folder)
    first = identify(str(latest))
    latest.unlink()
    latest.symlink_to(tiny("qwen3"))
    first.check()
    assert first.folder == folder


def test_weights_that_are_replaced_during_the_load_are_refused(folder, monkeypatch):
    start = llm.start_scheduler
    monkeypatch.setattr(llm, "start_scheduler", lambda *arguments: retrain(folder) or start(*arguments))
    with pytest.raises(LoadError, match=r"changed since the start: model\.safetensors"):
        LLM(folder)


def test_a_rank_with_other_weights_is_refused(folder):
    files = [folder / "model.safetensors"]

    class Rejoining(Peers):
        rank, leaders = 1, " ".join(sample_weights(files))

        def exchange(self, mine):
            return [{"weights": self.leaders}, mine]

    Rejoining().compare_weights(files)
    retrain(folder)
    with pytest.raises(LoadError, match="Rank 1 has other weights than rank 0"):
        Rejoining().compare_weights(files)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_a_loaded_model_needs_no_file_even_for_its_first_grammar(tiny, tmp_path, monkeypatch, family):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    # In the checkpoint's own dtype, no conversion forces a copy of a tensor.
    untouched, loaded = (LLM(each, dtype="float32", max_total_tokens=200) for each in (tiny(family), folder))
    assert str(folder) not in Path("/proc/self/maps").read_text()
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, regex="[a-z]{5}")
    expected = untouched.generate("owl", params)
    shutil.rmtree(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert loaded.generate("owl", params) == expected


def test_a_tokenizer_with_nowhere_to_write_says_to_set_tmpdir(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    monkeypatch.setattr(tokenizer, "SHARED_MEMORY", str(tmp_path / "gone too"))
    with pytest.raises(LoadError, match="Set TMPDIR to a writable folder"):
        tokenizer.load_tokenizer(folder)
