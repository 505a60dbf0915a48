"""Finding a checkpoint's files: in folders, on a mock of the hub, and in its cache."""

import hashlib
import importlib
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from forerun import LLM, MTPDecodingConfig, SamplingParams
from forerun.checkpoints.files import Checkpoint
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import read_tensors
from tests.families.published import Published, write
from tests.models import tiny_model, tiny_tokenizer, transformers_greedy

REPO, DEMO = "maker/tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
MTP = MTPDecodingConfig(max_draft_len=2)
NORM = "model.layers.2.enorm.weight"
GREEDY = SamplingParams(temperature=0, max_tokens=4)


class Hub:
    """Answers the hub's client in place of the network. `folders` has each revision's files."""

    def __init__(self, http):
        self.http, self.folders, self.requests = http, {}, []

    def __call__(self, request):
        found = re.fullmatch(f"/{REPO}/resolve/([^/]+)/(.+)", request.url.path)
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in self.folders}
        if REPO in request.url.path:
            self.requests.append(request.url.path.rpartition("/")[2])
        if found is None:
            return self.missing("EntryNotFound")
        if (revision := commits.get(found[1], found[1])) not in self.folders:
            return self.missing("RevisionNotFound")
        commit = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        if not (path := Path(self.folders[revision], found[2])).is_file():
            return self.missing("EntryNotFound", commit)
        data = path.read_bytes()
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "Content-Length": str(len(data))}
        body = b"" if request.method == "HEAD" else data
        return self.http.Response(200, headers=commit | headers, content=iter([body]))

    def missing(self, code, headers=()):
        return self.http.Response(404, headers={"X-Error-Code": code, **dict(headers)})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    session = huggingface_hub.get_session()
    hub = Hub(importlib.import_module(type(session).__module__.partition(".")[0]))
    monkeypatch.setattr(hub.http.HTTPTransport, "handle_request", lambda _, request: hub(request))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default_cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return hub


@pytest.fixture(scope="module")
def tiny():
    return Published("glm4_moe")


def publish(hub, folder, tiny, *, retrained="model.embed_tokens.weight"):
    """`main`, and a `v2` in which an MTP norm and one other tensor are doubled."""
    for revision, scale in [("main", 1), ("v2", 2)]:
        tensors = tiny.target_tensors | tiny.mtp_tensors
        tensors |= {name: tensors[name] * scale for name in {NORM, retrained}}
        (folder / revision).mkdir()
        hub.folders[revision] = write(
            folder / revision, tiny.config, {"model.safetensors": tensors}
        )
        tiny_tokenizer().save_pretrained(folder / revision)


def mtp_scale(llm, tiny):
    return (llm.draft_model.layers[0].enorm.weight.cpu() / tiny.mtp_tensors[NORM]).mean().item()


def test_a_revision_covers_every_file(hub, tmp_path, tiny):
    publish(hub, tmp_path, tiny)
    (tmp_path / "v2" / "chat_template.jinja").write_text("second")
    assert mtp_scale(LLM(REPO, MTP), tiny) == 1
    llm = LLM(REPO, MTP, revision="v2")
    assert (mtp_scale(llm, tiny), llm.tokenizer.chat_template) == (2, "second")
    embedding = llm.target.model.get_input_embeddings().weight.cpu()
    assert torch.equal(embedding, 2 * tiny.target_tensors["model.embed_tokens.weight"])
    with pytest.raises(OSError, match="at revision v3"):
        LLM(REPO, revision="v3")
    with pytest.raises(ValueError, match="is a folder, so it has no revision"):
        LLM(tmp_path / "main", revision="v2")


@pytest.mark.parametrize("has_mtp", [True, False])
def test_a_model_on_disk_takes_one_request(has_mtp, hub, tmp_path, tiny):
    publish(hub, tmp_path, tiny)
    if not has_mtp:
        tiny_model().save_pretrained(tmp_path / "main")
    for _ in range(2):
        hub.requests.clear()
        LLM(REPO, MTP if has_mtp else None)
    assert hub.requests == ["config.json"]


def test_a_loaded_model_gets_the_mtp_layers_of_its_own_revision(hub, tmp_path, tiny):
    publish(hub, tmp_path, tiny)
    models = [AutoModelForCausalLM.from_pretrained(REPO, revision=each) for each in ("main", "v2")]
    assert [mtp_scale(LLM(model, MTP), tiny) for model in models] == [1, 2]


def test_revisions_that_the_model_cant_tell_apart_are_refused(hub, tmp_path, tiny):
    publish(hub, tmp_path, tiny, retrained=NORM)
    _, model = [
        AutoModelForCausalLM.from_pretrained(REPO, revision=each) for each in ("main", "v2")
    ]
    with pytest.raises(ValueError, match="pass revision="):
        LLM(model, MTP)
    assert mtp_scale(LLM(model, MTP, revision="v2"), tiny) == 2


def test_another_cache_works_offline(hub, tmp_path, tiny, monkeypatch):
    publish(hub, tmp_path, tiny)
    place = {"revision": "v2", "cache_dir": tmp_path / "other"}
    model = AutoModelForCausalLM.from_pretrained(REPO, **place)
    with pytest.warns(UserWarning, match="main's MTP layers will draft"):
        LLM(model, MTP)
    shutil.rmtree(tmp_path / "default_cache")
    LLM(REPO, **place)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert mtp_scale(LLM(REPO, MTP, **place), tiny) == 2
    assert mtp_scale(LLM(model, MTP, cache_dir=place["cache_dir"]), tiny) == 2
    for source in (REPO, model):
        with pytest.raises(FileNotFoundError, match=r"isn't in the cache .* hub can't be reached"):
            LLM(source, MTP)
    assert not hub.requests


def test_only_the_shards_that_are_read_are_fetched(hub, tmp_path, tiny):
    shards = {"a.safetensors": tiny.target_tensors, "b.safetensors": tiny.mtp_tensors}
    hub.folders["main"] = write(tmp_path, tiny.config, shards)
    tensors = read_tensors(REPO)
    assert NORM in tensors
    assert tensors.keys() == tiny.target_tensors.keys() | tiny.mtp_tensors.keys()
    assert not shards.keys() & hub.requests
    assert torch.equal(tensors[NORM], tiny.mtp_tensors[NORM])
    assert shards.keys() & hub.requests == {"b.safetensors"}


@pytest.mark.parametrize("layout", ["stale index", "unindexed mtp", "named", "no index"])
def test_weights_are_found_as_the_other_engines_find_them(layout, tmp_path, tiny):
    config, everything = tiny.config, tiny.target_tensors | tiny.mtp_tensors
    index = tmp_path / "model.safetensors.index.json"
    write(
        tmp_path, config, {"1.safetensors": tiny.target_tensors, "2.safetensors": tiny.mtp_tensors}
    )
    if layout == "no index":
        index.unlink()
    else:
        index.write_text(
            json.dumps({"weight_map": dict.fromkeys(tiny.target_tensors, "1.safetensors")})
        )
    if layout == "stale index":
        save_file(everything, tmp_path / "model.safetensors")
    elif layout == "unindexed mtp":
        (tmp_path / "2.safetensors").rename(tmp_path / "mtp.safetensors")
    elif layout == "named":
        save_file(everything, tmp_path / "x.safetensors")
        named = config | {"transformers_weights": "x.safetensors"}
        (tmp_path / "config.json").write_text(json.dumps(named))
    llm = LLM(tmp_path, MTP)
    assert mtp_scale(llm, tiny) == 1
    result = llm.generate([3, 4, 5], GREEDY)[0]
    assert result.token_ids == transformers_greedy(tiny.model, [3, 4, 5], 4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", "[" * 100_000, "not valid JSON"),
        ("model.safetensors.index.json", "{}", "has no weight_map"),
        ("model.safetensors", "cut short", "damaged or cut short"),
        ("pytorch_model.bin", "", "has no model.safetensors"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_named(name, content, cause, tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        Target(tmp_path)


def test_a_folder_may_be_under_home_or_relative(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    sources = [Target("~/model").source, Target("model").source]
    monkeypatch.chdir(tmp_path / "model")
    for source in sources:
        assert read_tensors(source).keys() == load_file("model.safetensors").keys()


@pytest.mark.demo_model
def test_the_demo_model_by_commit_from_another_cache_offline(tmp_path, monkeypatch):
    expected = LLM(DEMO).chat([{"role": "user", "content": "Hi"}], GREEDY)[0].text
    folder = Checkpoint(DEMO).folder
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / folder.parents[1].name).symlink_to(folder.parents[1])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    llm = LLM(DEMO, revision=folder.name, cache_dir=tmp_path / "other")
    assert llm.chat([{"role": "user", "content": "Hi"}], GREEDY)[0].text == expected
