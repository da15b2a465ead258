"""A model's files as people have them: edited on Windows, cloned without LFS, cut off, or with code."""

import json
import shutil

import pytest
import transformers.dynamic_module_utils

from radixserve import LLM, LoadError, SamplingParams
from radixserve.errors import RequestError
from radixserve.models.config import load_config
from radixserve.server.text.chat import Chat
from radixserve.server.text.defaults import sampling_defaults
from radixserve.server.text.tokenizer import Tokenizer
from tests import checkpoints

HELLO = [{"role": "user", "content": "héllo"}]
TEMPLATE = "{% for m in messages %}\n«{{ m.role }}»\n{{ m.content + '\n' }}{% endfor %}\n"
RENDERED = "«user»\nhéllo\n"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 269060552\n"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("qwen3"), tmp_path / "Modèles [à moi]" / "mon 模型 v1.0")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=1, ensure_ascii=False))


def save_on_windows(*files):
    for file in files:
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")


def rendered(folder, *options):
    return Tokenizer(folder, *options).template.render(Chat(messages=HELLO))


def test_a_folder_saved_on_windows_answers_like_a_clean_one_under_a_grammar(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit(folder / "generation_config.json", temperature=0.25)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, regex="[a-z]{5}")
    expected = LLM(folder).chat(HELLO, params)
    save_on_windows(*folder.glob("*.json"), *folder.glob("*.jinja"))
    assert LLM(folder).chat(HELLO, params) == expected
    assert len(expected[0].text) == 5
    assert sampling_defaults(folder) == {"temperature": 0.25}


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja", "mine"])
def test_no_mark_or_carriage_return_of_a_template_reaches_the_prompt(folder, name):
    (folder / "chat_template.jinja").unlink()
    (file := folder / name).parent.mkdir(exist_ok=True)
    file.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    assert rendered(folder, str(file) if name == "mine" else None) == RENDERED


def test_a_template_pasted_into_the_tokenizers_config_may_have_carriage_returns(folder):
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("\n", "\r\n"))
    save_on_windows(folder / "tokenizer_config.json")
    assert rendered(folder) == RENDERED


def test_a_folder_may_be_named_from_the_current_one(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert rendered(folder.relative_to(folder.parent)) == "<s>[user]héllo"


NEEDED = ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"]


@pytest.mark.parametrize("name", [*NEEDED, "chat_template.jinja"])
def test_a_git_lfs_pointer_is_named_as_one(folder, name):
    (folder / name).write_text(POINTER)
    with pytest.raises(LoadError, match=f"/{name} is a Git LFS pointer.*git lfs pull"):
        LLM(folder)


def test_a_pointer_matters_only_where_the_file_is_read(folder):
    (folder / "tokenizer.model").write_text(POINTER)
    assert rendered(folder) == "<s>[user]héllo"
    (folder / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match=r"tokenizer\.model is a Git LFS pointer"):
        Tokenizer(folder)


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize("name", NEEDED)
def test_a_cut_off_download_is_named_as_one(folder, name, share):
    whole = (folder / name).read_bytes().rstrip()
    (folder / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(LoadError, match=f"{folder.name}/{name} .* was not downloaded whole"):
        LLM(folder)


def test_shards_need_their_index(tmp_path):
    folder = checkpoints.save(checkpoints.random_model("qwen3"), tmp_path, max_shard_size="100KB")
    edit(index := folder / "model.safetensors.index.json", weight_map=["model.safetensors"])
    with pytest.raises(LoadError, match="weight_map in"):
        LLM(folder)
    index.unlink()
    with pytest.raises(LoadError, match=f"has shards, but lacks {index.name}"):
        LLM(folder)


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__mro__",
        "cycler.__init__.__globals__.os.getpid()",
        "raise_exception.__globals__['__builtins__'].len('')",
        "messages.append(1)",
    ],
)
def test_a_template_runs_in_a_sandbox(folder, expression):
    (file := folder / "chat_template.jinja").write_text(f"{{{{ {expression} }}}}")
    for given in (None, str(file)):
        with pytest.raises(RequestError, match="unsafe"):
            rendered(folder, given)


def test_a_template_cannot_read_files(folder):
    (folder / "chat_template.jinja").write_text(f"{{% include '{folder}/config.json' %}}")
    with pytest.raises(RequestError, match="no loader"):
        rendered(folder)


def test_a_folders_code_runs_only_if_trusted_and_only_for_the_tokenizer(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name, base in (("tokens", "PreTrainedTokenizerFast"), ("settings", "Qwen3Config")):
        (folder / f"{name}.py").write_text(
            f"import transformers\nopen({str(tmp_path / name)!r}, 'w').close()\n"
            f"class Own(transformers.{base}): pass\n"
        )
    edit(folder / "config.json", auto_map={"AutoConfig": "settings.Own"})
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "tokens.Own"]}}
    edit(folder / "tokenizer_config.json", **own)

    assert LLM(folder).generate("owl", SamplingParams(regex="yes"))[0].text == "yes"
    assert not (tmp_path / "tokens").exists()
    assert LLM(folder, trust_remote_code=True).generate("owl", SamplingParams(regex="yes"))[0].text == "yes"
    assert (tmp_path / "tokens").exists()

    edit(folder / "config.json", model_type="own")
    for load in (load_config, lambda folder: Tokenizer(folder, trust_remote_code=True)):
        with pytest.raises(LoadError, match=r"config\.json is invalid"):
            load(folder)
    assert not (tmp_path / "settings").exists()
