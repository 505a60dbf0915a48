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
    output = Output(out.tokens, out.lengths, out.path, out.error, out.thinking)
    _launch_verify(problem, output)
    if out.logprobs is not None:
        _launch_logprobs(problem, output, out)


def _launch_verify(problem: Problem, output: Output) -> None:
    features, max_depth = int(problem.params.features), problem.max_depth
    size, width = problem.draft_tokens.shape
    is_tree, is_relaxed = problem.parents is not None, problem.relaxed is not None
    # Biases, penalties and a bitmask have one kernel for all sampling options, to compile less.
    is_edited = bool(features & _EDITS) or problem.bitmask is not None
    target, draft = _target_source(problem, is_edited), None
    if problem.draft_logits is not None:
        draft = _draft_source(problem.draft_logits, problem.draft_vocab)
    config = schedule.configure(
        target.size if draft is None else max(target.size, draft.size),
        is_relaxed or is_edited or bool(features & _SAMPLING),
        is_relaxed or is_edited or bool(features & _TRUNCATION),
        is_tree,
        draft is not None,
        is_edited,
    )
    rule, signature = _rule(problem), _signature(problem.params)
    shape = (problem.target_logits.shape[0], width, max_depth)
    nodes = (width if is_tree else max_depth) + 1

    if draft is not None and problem.method == "block":
        batch = _batch(problem, size * nodes * config.unit)
        splits = schedule.count_splits(size * nodes, config)
        block_ratios_kernel[size * splits, nodes](
            batch, signature, target, draft, *shape, splits, **_options(config)
        )
        block_accept_kernel[size * splits, max(1, max_depth - 1)](
            batch, signature, target, draft, rule, output, *shape, splits, **_options(config)
        )
    elif schedule.walks_serially(size, nodes, max_depth):
        batch = _batch(problem, size * config.unit)
        config = config._replace(registers=schedule.AMPLE_REGISTERS)
        verify_serial_kernel[size,](
            batch, signature, target, draft, rule, output, *shape, **_options(config)
        )
    else:
        batch = _batch(problem, size * nodes * config.unit)
        splits = schedule.count_splits(size * nodes, config)
        skips = int(not is_tree and schedule.skips_rows(size * nodes * splits))
        verify_parallel_kernel[size * splits, nodes](
            batch, signature, target, draft, rule, output, *shape, splits, skips, **_options(config)
        )


def _launch_logprobs(problem: Problem, output: Output, out: VerifyOutput) -> None:
    logits, (size, width) = problem.target_logits, problem.draft_tokens.shape
    raw, levels = Source(logits, *_row_strides(logits), logits.shape[-1]), problem.max_depth + 1
    config = schedule.configure(raw.size, sampling=True, truncates=False)
    batch = _batch(problem, size * levels * config.unit)
    splits = schedule.count_splits(size * levels, config)
    buffers = (out.logprobs, out.top_logprobs, out.top_tokens)
    shape = (logits.shape[0], width, problem.max_depth)
    logprobs_kernel[size * splits, levels](
        batch, _signature(problem.params), raw, output, *buffers, *shape, splits, **_options(config)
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
    batch = _requests(params, positions, slots, None, out, None, size * config.unit)
    splits = schedule.count_splits(size, config)
    sample_drafts_kernel[size * splits,](
        batch, _signature(params), draft, out, stream, splits, **_options(config)
    )


def _options(config: schedule.Config) -> dict[str, object]:
    # A logit must come out the same each time it is read, and a sum the same in every thread.
    # Fusing multiplies into adds would leave both to the compiler.
    return {
        "config": config,
        "num_warps": 8,
        "maxnreg": config.registers,
        "enable_fp_fusion": False,
    }


def _batch(problem: Problem, scratch_size: int) -> Batch:
    return _requests(
        problem.params,
        problem.positions,
        problem.slots,
        problem.offsets,
        problem.draft_tokens,
        problem.parents,
        scratch_size,
    )


def _requests(
    params: SamplingBatch,
    positions: Tensor,
    slots: Tensor | None,
    offsets: Tensor | None,
    drafts: Tensor,
    parents: Tensor | None,
    scratch_size: int,
) -> Batch:
    indices = (positions, slots, offsets, drafts, parents)
    return Batch._make(
        (
            params.floats,
            params.ints,
            params.num_slots,
            *[None if tensor is None else _aligned(tensor) for tensor in indices],
            params.arrivals,
            torch.empty(scratch_size, dtype=torch.float32, device=params.device),
        )
    )


def _signature(params: SamplingBatch) -> int:
    return int(params.features) | params.num_logprobs << FEATURE_BITS.value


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
        None,
        biases,
        counts,
        bitmask,
        *mask_strides,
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
