"""The Triton back end's launchers. docs/verify.md describes the kernels' design."""

import torch
from torch import Tensor

from forerun.kernels.verify import schedule
from forerun.kernels.verify.batch import EDITS, TRUNCATION, Feature, SamplingBatch
from forerun.kernels.verify.triton_backend.arguments import (
    FEATURE_BITS,
    Batch,
    Output,
    Rule,
    Source,
)
from forerun.kernels.verify.triton_backend.block import block_accept_kernel, block_ratios_kernel
from forerun.kernels.verify.triton_backend.drafts import sample_drafts_kernel
from forerun.kernels.verify.triton_backend.logprobs import logprobs_kernel
from forerun.kernels.verify.triton_backend.walk import verify_parallel_kernel, verify_serial_kernel
from forerun.kernels.verify.types import DraftVocab, Problem, VerifyOutput

_NO_RULE = Rule()
_SAMPLING, _TRUNCATION, _EDITS = int(Feature.SAMPLING), int(TRUNCATION), int(EDITS)


def verify(problem: Problem, out: VerifyOutput) -> None:
    """Fills `out`."""
    params, logits, max_depth = problem.params, problem.target_logits, problem.max_depth
    (size, width), features = problem.draft_tokens.shape, int(params.features)
    is_tree, is_relaxed = problem.parents is not None, problem.relaxed is not None
    # Biases, penalties and a bitmask have one kernel for all sampling options, to compile less.
    is_edited = bool(features & _EDITS) or problem.bitmask is not None
    target, draft = _target_source(problem, is_edited), None
    if problem.draft_logits is not None:
        draft = _draft_source(problem.draft_logits, problem.draft_vocab)
    config = schedule.configure(
        target.size if draft is None else max(target.size, draft.size),
        sampling=is_relaxed or is_edited or bool(features & _SAMPLING),
        truncates=is_relaxed or is_edited or bool(features & _TRUNCATION),
        tree=is_tree,
        dense=draft is not None,
        edited=is_edited,
    )
    indices = {"positions": problem.positions, "slots": problem.slots, "offsets": problem.offsets}
    batch = _batch(params, **indices, drafts=problem.draft_tokens, parents=problem.parents)
    shape = {"num_rows": logits.shape[0], "width": width, "max_depth": max_depth}
    rows, rule = {"target": target, "draft": draft, **shape}, _rule(problem)
    output = Output(out.tokens, out.lengths, out.path, out.error, out.thinking)
    nodes = (width if is_tree else max_depth) + 1
    splits = schedule.count_splits(size * nodes, config)

    if draft is not None and problem.method == "block":
        common = _common(params, batch, config, size * nodes) | rows | {"splits": splits}
        block_ratios_kernel[size * splits, nodes](**common)
        block_accept_kernel[size * splits, max(1, max_depth - 1)](**common, rule=rule, out=output)
    elif schedule.walks_serially(size, nodes, max_depth):
        common = _common(params, batch, config._replace(registers=schedule.AMPLE_REGISTERS), size)
        verify_serial_kernel[size,](**common, **rows, rule=rule, out=output)
    else:
        common = _common(params, batch, config, size * nodes) | rows | {"splits": splits}
        skips = int(not is_tree and schedule.skips_rows(size * nodes * splits))
        verify_parallel_kernel[size * splits, nodes](**common, rule=rule, out=output, skips=skips)

    if out.logprobs is not None:
        config = schedule.configure(target.size, sampling=True, truncates=False)
        splits = schedule.count_splits(size * (max_depth + 1), config)
        logprobs_kernel[size * splits, max_depth + 1](
            **_common(params, batch, config, size * (max_depth + 1)),
            **shape,
            raw=Source(logits, *_row_strides(logits), target.size),
            out=output,
            logprobs=out.logprobs,
            top_logprobs=out.top_logprobs,
            top_tokens=out.top_tokens,
            splits=splits,
        )


def sample_drafts(
    logits: Tensor,
    params: SamplingBatch,
    positions: Tensor,
    stream: int,
    slots: Tensor | None,
    vocab: DraftVocab | None,
    out: Tensor,
) -> None:
    """Fills `out`, [B], with one draw from each row of `logits`, [B, Vd]."""
    features, size = int(params.features), logits.shape[0]
    draft = _draft_source(logits, vocab)
    sampling, truncates = bool(features & _SAMPLING), bool(features & _TRUNCATION)
    config = schedule.configure(draft.size, sampling, truncates, edited=vocab is not None)
    batch = _batch(params, positions=positions, slots=slots, offsets=None, drafts=out, parents=None)
    common, splits = _common(params, batch, config, size), schedule.count_splits(size, config)
    sample_drafts_kernel[size * splits,](
        **common, draft=draft, tokens=out, noise_stream=stream, splits=splits
    )


def _batch(params: SamplingBatch, **indices: Tensor | None) -> Batch:
    tensors = {name: None if each is None else _aligned(each) for name, each in indices.items()}
    tables = {"floats": params.floats, "ints": params.ints, "arrivals": params.arrivals}
    return Batch(**tables, **tensors, num_slots=params.num_slots, scratch=None)


def _common(
    params: SamplingBatch, batch: Batch, config: schedule.Config, nodes: int
) -> dict[str, object]:
    """What every kernel takes, with scratch memory for `nodes` in flight."""
    scratch = torch.empty(nodes * config.unit, dtype=torch.float32, device=params.device)
    return {
        "batch": batch._replace(scratch=scratch),
        "signature": int(params.features) | params.num_logprobs << FEATURE_BITS.value,
        "config": config,
        "num_warps": 8,
        "maxnreg": config.registers,
        # A logit must come out the same each time it is read, and a sum the same in every thread.
        # Fusing multiplies into adds would leave both to the compiler.
        "enable_fp_fusion": False,
    }


def _aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and on a 16-byte boundary, since Triton would compile anew for another."""
    if tensor.data_ptr() % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def _target_source(problem: Problem, is_edited: bool) -> Source:
    logits, bitmask = problem.target_logits, problem.bitmask
    # A table that no request needs is never read, so any int32 tensor stands in for it.
    biases, counts = (
        None if not is_edited else problem.params.arrivals if table is None else table
        for table in (problem.params.biases, problem.counts)
    )
    mask_strides = (None, None) if bitmask is None else _row_strides(bitmask)
    return Source(
        logits,
        *_row_strides(logits),
        logits.shape[-1],
        biases=biases,
        counts=counts,
        bitmask=bitmask,
        mask_request_stride=mask_strides[0],
        mask_row_stride=mask_strides[1],
    )


def _row_strides(tensor: Tensor) -> tuple[int, int]:
    """From request to request and from row to row. Packed rows are found by their offsets."""
    strides = tensor.stride()
    return (strides[0], strides[1]) if len(strides) == 3 else (0, strides[0])


def _draft_source(logits: Tensor, vocab: DraftVocab | None) -> Source:
    strides = (logits.stride(0), logits.stride(1) if logits.ndim == 3 else 0)
    if vocab is None:
        return Source(logits, *strides, logits.shape[-1])
    return Source(logits, *strides, vocab.vocab_size, vocab.columns)


def _rule(problem: Problem) -> Rule:
    if problem.forced_acceptance is not None:
        whole, fraction = divmod(min(problem.forced_acceptance, problem.max_depth), 1)
        return Rule(float(whole), float(fraction))
    if (relaxed := problem.relaxed) is None or problem.thinking is None:
        return _NO_RULE
    return Rule(
        thinking=_aligned(problem.thinking),
        relaxed_topk=relaxed.topk,
        relaxed_delta=float(relaxed.delta),
        begin_token=relaxed.begin_token,
        end_token=relaxed.end_token,
    )
