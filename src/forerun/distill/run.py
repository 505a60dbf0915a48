"""The whole job: generate data, train, calibrate, save."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from torch import Tensor, nn

from forerun.checkpoints.distilled import describe_target, save_distilled
from forerun.checkpoints.drafter import default_config, load_drafter
from forerun.checkpoints.target import Target
from forerun.config import SamplingParams
from forerun.distill import eagle3
from forerun.distill.batch import Batch
from forerun.distill.calibration import fit_calibration, observe
from forerun.distill.data import MIN_ANSWER_TOKENS, Example, FeatureWorker, answer, generate_data
from forerun.distill.objectives import LogitTransform, Teacher, dspark_loss, eagle3_loss, mtp_loss
from forerun.distill.prompts import Question
from forerun.distill.storage import check_replaceable, staged
from forerun.distill.train import agreement_on, train
from forerun.drafters import DSparkDrafter
from forerun.drafters.formats.distilled import DRAFT_VOCAB, DSparkRecord, MTPRecord, Record
from forerun.engine import LLM
from forerun.host import FeatureLayer
from forerun.models.parts import TransformersParts

HELD_OUT_EVERY = 64
FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm")
OBJECTIVES: dict[str, Any] = {"mtp": mtp_loss, "dspark": dspark_loss, "eagle3": eagle3_loss}

Report = Callable[[str, int, int, str], None]
"""Takes a stage's name, how much of it is done, out of how much, and a remark."""


class DistillSettings(BaseModel):
    """docs/distill.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Literal["mtp", "dspark", "eagle3"] = "mtp"
    num_prompts: int = Field(default=6144, ge=2)
    max_tokens: int = Field(default=160, ge=MIN_ANSWER_TOKENS, le=8192)
    epochs: PositiveInt = 4
    draft_vocab_size: PositiveInt = 16384
    num_nextn_predict_layers: int = Field(default=1, ge=1, le=16)
    block_size: int = Field(default=7, ge=1, le=64)
    batch_size: PositiveInt = 256
    seed: int = Field(default=0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        for name, method in {"num_nextn_predict_layers": "mtp", "block_size": "dspark"}.items():
            is_set = getattr(self, name) != type(self).model_fields[name].default
            if is_set and self.method != method:
                raise ValueError(f"{name} doesn't apply to the method {self.method}")
        return self


def distill(
    target: Target,
    tokenizer: Any,
    out: Path,
    work: Path,
    settings: DistillSettings,
    prompts: Sequence[Question] = (),
    report: Report = lambda *progress: None,
    *,
    overwrite: bool = False,
) -> float:
    """Writes a drafter for `target` to `out`, and returns its held-out first-draft agreement.

    The data and checkpoints go to `work`. The same call resumes from whatever is there.
    A finished drafter in `out` is replaced only with `overwrite`, once the new one is whole.
    """
    check_replaceable(out, overwrite)
    out.mkdir(parents=True, exist_ok=True)
    _rehearse(target, work, settings)
    examples = generate_data(
        target,
        tokenizer,
        work,
        _feature_layers(settings, target),
        prompts=prompts,
        num_prompts=settings.num_prompts,
        max_tokens=settings.max_tokens,
        batch_size=settings.batch_size,
        seed=settings.seed,
        report=lambda done, total: report("Generating", done, total, ""),
    )
    return _fit(target, examples, out, work, settings, report, overwrite)


def _rehearse(target: Target, work: Path, settings: DistillSettings) -> None:
    """Does the whole job on a few tokens, so that a model that it can't fit costs no hours."""
    work.mkdir(parents=True, exist_ok=True)
    refusal = f"can't distil {settings.method} for a {target.config.model_type} model"
    if not hasattr(target.decoder, "layers"):
        raise ValueError(f"{refusal}, whose decoder has no `layers`: n-grams need no drafter")
    brief = settings.model_copy(update={"epochs": 1, "max_tokens": MIN_ANSWER_TOKENS})
    prompt = [0, 1]
    small: dict[str, Any] = {"max_seq_len": 16, "kv_cache_tokens": 64, "cuda_graphs": False}
    try:
        with TemporaryDirectory(prefix=".forerun-", dir=work) as name:
            llm = LLM(target, FeatureWorker(_feature_layers(brief, target)), **small)
            examples = answer(llm, [prompt] * 2, [0, 1], brief.max_tokens)
            _fit(target, examples, Path(name), Path(name), brief)
            config = default_config(target, name).model_copy(update={"adaptive_draft_len": False})
            llm = LLM(target, config, **small)
            llm.generate(prompt, SamplingParams(max_tokens=4, ignore_eos=True))
    except (OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        hint = ". Try --method dspark, whose layers are its own" * (settings.method == "mtp")
        raise ValueError(f"{refusal}: {error}{hint}") from error


def _fit(
    target: Target,
    examples: list[Example],
    out: Path,
    work: Path,
    settings: DistillSettings,
    report: Report = lambda *progress: None,
    overwrite: bool = False,
) -> float:
    """Trains, calibrates and saves a drafter, and returns its held-out agreement."""
    held_out = examples[::HELD_OUT_EVERY]
    training = [example for index, example in enumerate(examples) if index % HELD_OUT_EVERY]

    all_tokens = torch.cat([example.tokens for example in training])
    by_frequency = all_tokens.bincount(minlength=target.vocab_size).argsort(
        descending=True, stable=True
    )
    token_ids, frequency_order = by_frequency[: settings.draft_vocab_size].to(target.device).sort()
    transform = LogitTransform.of(target)
    record = _describe(settings, target, transform, len(token_ids), int(by_frequency[-1]))
    drafter = _initialise(record, target, training, settings.seed)
    parts = target.head.weight, target.head.bias
    head = [part[token_ids].bfloat16() for part in parts if part is not None]
    objective = partial(OBJECTIVES[settings.method], drafter)

    def loss_of(batch: Batch) -> tuple[Tensor, Tensor]:
        return objective(batch, Teacher(batch, head, transform, token_ids, frequency_order))

    # The batch size is generation's alone, and may be lowered to resume.
    recipe = settings.model_dump_json(exclude={"batch_size"})
    identity = record.model_dump_json() + recipe + str(all_tokens.sum())
    train(
        drafter,
        loss_of,
        training,
        epochs=settings.epochs,
        seed=settings.seed,
        checkpoint=work / f"train-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.pt",
        report=lambda done, total, rate: report("Training", done, total, f"agreement {rate:.1%}"),
    )
    tensors = drafter.state_dict() | {DRAFT_VOCAB: token_ids}
    agreement = agreement_on(loss_of, held_out, target.device)
    with staged(out) as folder:
        if isinstance(record, eagle3.Eagle3Record):
            eagle3.save_eagle3(folder, record, drafter, target, token_ids, transform.scale)
        else:
            save_distilled(folder, record, tensors)
        if isinstance(record, DSparkRecord):
            report("Calibrating", 0, 1, "")
            calibration = _calibrate(folder, target, held_out, settings.max_tokens)
            save_distilled(folder, record.model_copy(update=calibration), tensors)
            report("Calibrating", 1, 1, "")
        check_replaceable(out, overwrite)  # another run may have finished meanwhile
    return agreement


def _feature_layers(settings: DistillSettings, target: Target) -> tuple[FeatureLayer, ...]:
    if settings.method == "eagle3":
        return (*eagle3.feature_layers(target), "final")
    depth = target.config.num_hidden_layers
    inner = sorted({depth // 3, 2 * depth // 3}) if settings.method == "dspark" else []
    return (*inner, "final")


def _describe(
    settings: DistillSettings,
    target: Target,
    transform: LogitTransform,
    draft_vocab_size: int,
    rarest_token: int,
) -> Record | eagle3.Eagle3Record:
    if settings.method == "eagle3":
        return eagle3.Eagle3Record.describe(target, draft_vocab_size)
    shared: dict[str, Any] = {
        "target": describe_target(target),
        "draft_vocab_size": draft_vocab_size,
        "logit_scale": transform.scale,
        "final_logit_softcapping": transform.cap,
    }
    if settings.method == "mtp":
        return MTPRecord(num_nextn_predict_layers=settings.num_nextn_predict_layers, **shared)
    config = target.config
    heads = config.num_attention_heads
    return DSparkRecord(
        feature_layers=_feature_layers(settings, target),
        block_size=settings.block_size,
        mask_token_id=rarest_token,
        num_hidden_layers=2,
        intermediate_size=config.hidden_size * 3 // 2 // 32 * 32 + 32,
        num_attention_heads=heads,
        num_key_value_heads=getattr(config, "num_key_value_heads", heads),
        head_dim=config.hidden_size // heads // 2 * 2,
        markov_rank=min(256, config.hidden_size),
        confidence_temperatures=(1.0,) * settings.block_size,
        confidence_offsets=(0.0,) * settings.block_size,
        **shared,
    )


@torch.no_grad()
def _initialise(
    record: Record | eagle3.Eagle3Record, target: Target, examples: Sequence[Example], seed: int
) -> Any:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        drafter: Any = record.build(TransformersParts(target)).float().requires_grad_()
        for weight in drafter.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
        if record.method == "eagle3":
            eagle3.fit_first_weights(drafter, examples)
    # The output starts at the scale of the target's, which the shared head expects.
    if norms := [child for name, child in target.decoder.named_children() if name in FINAL_NORMS]:
        # Alternate signs pass a LayerNorm's centring, and their negative cancels its bias.
        signs = torch.tensor([[1, -1]]).repeat(1, target.config.hidden_size // 2)
        signs = signs.to(target.device, target.dtype)
        scale = (norms[0](signs) - norms[0](-signs)) * signs / 2
        for module in drafter.layers if record.method == "mtp" else [drafter]:
            module.norm.weight.copy_(scale[0])
    return drafter.eval()  # no dropout, as when it runs


def _calibrate(
    out: Path, target: Target, examples: Sequence[Example], max_tokens: int
) -> dict[str, Any]:
    drafter = load_drafter(str(out), target)
    assert isinstance(drafter, DSparkDrafter)
    prompts = [example.tokens[: example.prompt_len].tolist() for example in examples]
    temperatures, offsets = fit_calibration(*observe(target, drafter, prompts, max_tokens))
    return {"confidence_temperatures": tuple(temperatures), "confidence_offsets": tuple(offsets)}
