"""Distillation loses no work, refuses early, and trains a drafter as it will run."""

import errno
import itertools
import resource
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from forerun import LLM
from forerun.checkpoints.drafter import load_drafter
from forerun.checkpoints.target import Target
from forerun.distill import DistillSettings, distill, objectives
from forerun.distill.batch import Batch, BatchAttention
from forerun.distill.data import Example, FeatureWorker, answer
from forerun.distill.objectives import TEMPERATURE, LogitTransform, Teacher
from forerun.kernels.attention import AttentionKind
from forerun.models.attention import CacheKey
from tests.models import random_prompts, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def target():
    return Target(tiny_model(dtype=torch.bfloat16, vocab_size=257), device="cpu")


def run(target, folder, *arguments, overwrite=False, **settings):
    settings = DistillSettings(**{"num_prompts": 2, "max_tokens": 6, "epochs": 1} | settings)
    places = folder / "out", folder / "work"
    return distill(target, tiny_tokenizer(), *places, settings, *arguments, overwrite=overwrite)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def disk_that_fills(stage):
    """Gives a `report`. Once that hears of `stage`'s end, writes fail past 1,000 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def report(name, done, total, remark):
        if (name, done == total) == stage:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    try:
        yield report
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_finished_drafter_is_replaced_only_when_asked_and_only_by_a_whole_one(target, tmp_path):
    run(target, tmp_path)
    (tmp_path / "out/notes.txt").write_text("mine")
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match=r"holds a drafter.*--overwrite"):
        run(target, tmp_path, seed=1)
    # The disk fills under the data, then the checkpoint, then the drafter.
    for stage in [("Generating", False), ("Generating", True), ("Training", True)]:
        with pytest.raises(OSError, match="can't write") as caught, disk_that_fills(stage) as full:
            run(target, tmp_path, [], full, overwrite=True, seed=1)
        assert str(errno.EFBIG) in str(caught.value)
        assert contents(tmp_path / "out") == before
    stages = []
    run(target, tmp_path, [], lambda name, *rest: stages.append(name), overwrite=True, seed=1)
    after = contents(tmp_path / "out")
    assert "Training" not in stages
    assert after.keys() == before.keys()
    assert after["model.safetensors"] != before["model.safetensors"]
    assert not list((tmp_path / "work").glob(".*"))


def test_recorded_states_are_the_models_own_through_chunks_and_preemption(native_device):
    model = tiny_model(dtype=torch.float32).to(native_device)
    limits = {"max_seq_len": 64, "kv_cache_tokens": 96, "prefill_chunk_size": 7}
    llm = LLM(model, FeatureWorker((0, "final")), cuda_graphs=model.device.type == "cuda", **limits)
    prompts, starts = random_prompts([5, 12, 20, 3]), []
    with llm.watch(lambda update: starts.append(update.start)):
        examples = answer(llm, prompts, range(4), 40)
    assert starts.count(0) > len(prompts)
    for prompt, example in zip(prompts, examples, strict=True):
        assert example.tokens[: example.prompt_len].tolist() == prompt
        assert len(example.tokens) == len(prompt) + 39
        states = model(example.tokens[None].to(native_device), output_hidden_states=True)
        for feature, index in [(0, 1), ("final", -1)]:
            expected = states.hidden_states[index][0].cpu()
            torch.testing.assert_close(example.states[feature], expected, atol=1e-4, rtol=1e-4)


def test_long_prompts_are_skipped_and_counted_and_conversations_kept(target, tmp_path):
    chat = [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Hi"}]
    with pytest.warns(UserWarning, match="skipped 1 of 3 prompts"):
        run(target, tmp_path, ["Why?", "x" * 300, chat])
    (shard,) = map(load_file, (tmp_path / "work").glob("data-*"))
    rows = zip(shard["tokens"].split(shard["lengths"].tolist()), shard["prompt_lens"], strict=True)
    prompts = [tiny_tokenizer().decode(tokens[:length]) for tokens, length in rows]
    assert prompts == ["u:Why?<end>a:", "s:Rhyme.<end>u:Hi<end>a:"]


@pytest.mark.parametrize(
    ("family", "method", "works"),
    [
        *[(family, "mtp", True) for family in ("qwen3", "mistral", "gemma2", "gemma3_text")],
        *[(family, "mtp", True) for family in ("gpt_neox", "phi")],
        ("opt", "dspark", True),
        ("opt", "mtp", False),
        ("gpt2", "mtp", False),
    ],
)
def test_a_family_works_or_is_refused_before_any_data(family, method, works, tmp_path):
    if family in ("gpt2", "opt"):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, vocab_size=257, **sizes), dtype=torch.bfloat16
        )
    else:
        model = tiny_model(family, torch.bfloat16, vocab_size=257)
    target = Target(model, device="cpu")
    if works:
        run(target, tmp_path, ["a", "b"], method=method)
        weights = list(load_drafter(str(tmp_path / "out"), target).parameters())
        assert all(weight.isfinite().all() for weight in weights)
    else:
        with pytest.raises(ValueError, match=f"can't distil {method} for a {family} model"):
            run(target, tmp_path, method=method)
        assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (3, None), (1, None), (4, 0.7)])
@pytest.mark.parametrize(
    ("passes", "rows_each", "causal"), [(3, 1, True), (1, 3, False), (1, 3, True)]
)
def test_training_attention_is_that_of_each_draft_run_alone(
    window, softcap, passes, rows_each, causal
):
    torch.manual_seed(0)
    attention = BatchAttention(Batch([Example(torch.arange(16), 1, {})] * 2, torch.device("cpu")))
    anchors = torch.tensor([[0, 9], [12, 5]])

    def attend(rows, causal):
        """Queries, keys, values and the result, each [examples, rows, heads, size]."""
        parts = [torch.randn(2 * rows, heads, 8) for heads in (4, 2, 2)]
        kind = AttentionKind(0.4, window, softcap, causal)
        parts.append(attention.attend(CacheKey(True, 0), *parts, kind))
        return [part.unflatten(0, (2, rows)) for part in parts]

    def check(queries, keys, values, result, first, causal):
        for row in range(first, len(queries)):
            seen = slice(max(0, row - (window or 99) + 1), row + 1 if causal else None)
            for head in range(4):
                scores = keys[seen, head // 2] @ queries[row, head] * 0.4
                scores = softcap * (scores / softcap).tanh() if softcap else scores
                expected = scores.softmax(0) @ values[seen, head // 2]
                torch.testing.assert_close(result[row, head], expected)

    context = attend(16, True)
    attention.anchors = anchors
    later = [attend(2 * rows_each, causal) for _ in range(passes)]
    for example, index in itertools.product(range(2), range(2)):
        check(*(part[example] for part in context), 0, True)
        end, own = anchors[example, index] + 1, slice(index * rows_each, (index + 1) * rows_each)
        alone = [
            torch.cat([part[example, :end], *(one[number][example, own] for one in later)])
            for number, part in enumerate(context)
        ]
        check(*alone, end, causal)


LOGIT_KEYS = {
    "gemma2": {"final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.0625},
    "granite": {"logits_scaling": 8.0},
    "llama": {},
}


def logits_of(model, states):
    """The model's own, had its decoder given `states` [1, L, width]."""
    with model.model.norm.register_forward_hook(lambda *_: states):
        return model(torch.zeros(states.shape[:2], dtype=torch.long)).logits


@pytest.mark.parametrize("family", LOGIT_KEYS)
def test_the_loss_is_against_the_targets_own_logits(family, monkeypatch):
    monkeypatch.setattr(objectives, "REGRESSION_WEIGHT", 0)
    model = tiny_model(family, torch.float32, **LOGIT_KEYS[family])
    wanted, predicted = torch.randn(2, 1, 16, 32, generator=torch.Generator().manual_seed(0))
    example = Example(tokens=torch.arange(16), prompt_len=1, states={"final": wanted[0]})
    batch, ids = Batch([example], torch.device("cpu")), torch.arange(48)
    transform = LogitTransform.of(Target(model, device="cpu"))
    teacher = Teacher(batch, [model.lm_head.weight.detach()], transform, ids, ids)
    ours, _ = teacher.loss(predicted.requires_grad_(), batch.positions, torch.ones(1, 16))
    draft, own = (logits_of(model, states)[0] / TEMPERATURE for states in (predicted, wanted))
    expected = torch.nn.functional.cross_entropy(draft, own.softmax(-1))
    torch.testing.assert_close(*(torch.autograd.grad(x, predicted) for x in (ours, expected)))


@pytest.mark.parametrize(("family", "method"), [("gemma2", "mtp"), ("cohere", "dspark")])
def test_a_drafters_logits_are_scaled_and_capped_as_its_targets(family, method, tmp_path):
    model = tiny_model(family, torch.float32, vocab_size=257, **LOGIT_KEYS[family])
    target, states = Target(model, device="cpu"), torch.randn(1, 3, 32)
    run(target, tmp_path, method=method)
    head = load_drafter(str(tmp_path / "out"), target).vocabulary.head
    torch.testing.assert_close(head(states), logits_of(model, states))


def test_an_mtp_head_learns_from_the_prompt_but_is_scored_on_the_answer():
    example = Example(torch.arange(12), prompt_len=5, states={"final": torch.zeros(12, 4)})
    batch, calls = Batch([example], torch.device("cpu")), []

    def drafter(tokens, hidden, positions, attention, module):
        return hidden

    def loss(predicted, rows, weights):
        calls.append(weights)
        return torch.zeros(()), weights > 0

    drafter.layers = [None]
    teacher = SimpleNamespace(states=batch.states("final"), loss=loss)
    _, agreement = objectives.mtp_loss(drafter, batch, teacher)
    assert calls[0][0].tolist() == pytest.approx([0.4] * 4 + [1] * 7 + [0] * 5)
    assert agreement.tolist() == [7, 7]
