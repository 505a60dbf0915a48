from typing import Literal

import pytest
import torch
from safetensors.torch import save_file

from forerun import (
    LLM,
    DecodingConfig,
    DraftingWorker,
    DSparkDecodingConfig,
    DSparkWorker,
    MTPDecodingConfig,
    MTPEagleWorker,
    NGramDecodingConfig,
    NGramWorker,
    SamplingParams,
    get_spec_worker,
    load_decoding_config,
    register_worker,
)
from forerun.checkpoints.target import Target
from forerun.config import ModelDecodingConfig
from forerun.host import Drafts
from forerun.testing import check_worker
from tests.models import VOCAB, dspark_drafter, mtp_drafter, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=12)
MODEL, HEAD = "HuggingFaceTB/SmolLM2-135M-Instruct", "examples/drafters/smollm2-135m-mtp"


class CautiousConfig(MTPDecodingConfig):
    keep: int = 1


@register_worker(CautiousConfig)
class CautiousWorker(MTPEagleWorker):
    def draft(self, step, drafter):
        drafts = super().draft(step, drafter)
        return drafts and Drafts.chain(drafts.tokens[:, : self.config.keep])


class TableConfig(ModelDecodingConfig):
    decoding_type: Literal["Table"] = "Table"
    max_draft_len: int = 2


def load_table(config, loader):
    return loader.read(config.speculative_model)[1]["successors"]


@register_worker(TableConfig, load_drafter=load_table)
class TableWorker(DraftingWorker):
    def draft(self, step, successors):
        tokens = [step.accepted.newest]
        for _ in range(step.draft_len):
            tokens.append(successors[tokens[-1]])
        return Drafts.chain(torch.stack(tokens, 1)[:, 1:])


def most_drafts(llm, prompt):
    updates = []
    with llm.watch(updates.append):
        llm.generate(prompt, GREEDY)
    return max(len(update.drafts) for update in updates)


@pytest.mark.parametrize("keep", [1, 2])
def test_a_subclass_of_our_config_runs_its_own_worker_with_its_own_field(keep):
    target = Target(tiny_model())
    config = CautiousConfig(max_draft_len=3, keep=keep, adaptive_draft_len=False)
    llm = LLM(target, config, draft_model=mtp_drafter(target))
    assert type(llm.worker) is CautiousWorker
    assert type(llm.worker.config) is CautiousConfig
    assert most_drafts(llm, [1, 2, 3]) == keep
    assert type(get_spec_worker(MTPDecodingConfig().resolve(1))) is MTPEagleWorker


@pytest.mark.demo_model
def test_a_subclass_loads_its_speculative_model_as_its_parent_does(tmp_path):
    path = tmp_path / "config.yaml"
    options = {"max_draft_len": 3, "keep": 2, "adaptive_draft_len": False}
    CautiousConfig(speculative_model=HEAD, **options).to_file(path)
    llm = LLM(MODEL, load_decoding_config(path), max_batch_size=1)
    assert most_drafts(llm, "One, two, three,") == 2


def test_an_unregistered_subclass_keeps_its_fields_and_its_parents_worker():
    class Annotated(DSparkDecodingConfig):
        note: str = ""

    resolved = Annotated(note="mine").resolve(4)
    assert (type(resolved), resolved.note, resolved.max_draft_len) == (Annotated, "mine", 4)
    assert type(get_spec_worker(resolved)) is DSparkWorker


@pytest.mark.parametrize("name", ["config.json", "config.yaml"])
@pytest.mark.parametrize("config", [CautiousConfig(keep=2), TableConfig(speculative_model="é")])
def test_a_users_config_goes_through_a_file(tmp_path, name, config):
    config.to_file(tmp_path / name)
    assert load_decoding_config(tmp_path / name) == config
    assert type(config).from_file(tmp_path / name) == config


def test_a_users_loader_reads_its_speculative_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    successors = torch.arange(VOCAB).roll(-1)
    save_file({"successors": successors}, tmp_path / "model.safetensors")
    options = {"decoding_type": "Table", "speculative_model": str(tmp_path)}
    llm = LLM(tiny_model(), load_decoding_config(options))
    assert torch.equal(llm.draft_model, successors)
    assert (
        llm.generate([1], GREEDY)[0].token_ids == LLM(llm.target).generate([1], GREEDY)[0].token_ids
    )


def test_a_worker_that_only_drafts_conforms(native_device):
    table = torch.arange(12, device=native_device).roll(-1)
    check_worker(TableWorker(TableConfig()), lambda model: table, native_device)


def test_a_name_or_config_of_another_module_is_refused():
    class Rival(DecodingConfig):
        decoding_type: Literal["NGram"] = "NGram"

    for config_type in (Rival, NGramDecodingConfig, DecodingConfig):
        with pytest.raises(TypeError, match="subclass"):
            register_worker(config_type)(TableWorker)
    assert type(get_spec_worker(NGramDecodingConfig())) is NGramWorker
    with pytest.raises(TypeError, match="no worker is registered for a Rival"):
        get_spec_worker(Rival())


def test_a_drafter_of_another_kind_is_refused_by_name():
    target = Target(tiny_model())
    with pytest.raises(ValueError, match="DSparkDrafter, which MTPDecodingConfig can't run"):
        LLM(target, MTPDecodingConfig(), draft_model=dspark_drafter(target))
    with pytest.raises(ValueError, match="MTPDrafter, which DSparkDecodingConfig can't run"):
        LLM(target, DSparkDecodingConfig(), draft_model=mtp_drafter(target))
