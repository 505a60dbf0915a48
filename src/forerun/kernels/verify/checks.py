"""Everything that can be refused from shapes, dtypes and devices, before any launch."""

import math
from typing import get_args

import torch
from torch import Tensor

from forerun.kernels.arguments import check_tensor
from forerun.kernels.verify.batch import Feature, SamplingBatch
from forerun.kernels.verify.types import MAX_DRAFTS, DraftVocab, Method, Problem, VerifyOutput

_METHODS = get_args(Method)
_INDEX = (torch.int32, torch.int64)
_FLOAT = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Shape = tuple[int | None, ...]


def check_problem(problem: Problem) -> None:
    """Raises unless `verify` can honour every argument."""
    params, logits = problem.params, problem.target_logits
    _check_params(params)
    device = params.device
    _check("draft_tokens", problem.draft_tokens, (None, None), _INDEX, device)
    batch, num_drafts = problem.draft_tokens.shape
    if num_drafts > MAX_DRAFTS:
        raise ValueError(f"a request may have at most {MAX_DRAFTS} drafts, got {num_drafts}")
    _check_requests(batch, params, problem.positions, problem.slots, problem.method)
    if problem.offsets is None:
        _check_logits("target_logits", logits, (batch, num_drafts + 1, None), device)
    else:
        _check("offsets", problem.offsets, (batch + 1,), _INDEX, device)
        _check_logits("target_logits", logits, (None, None), device)
        if len(logits) < batch:
            raise ValueError(f"target_logits has {len(logits)} rows for {batch} requests")
    if problem.parents is not None:
        _check("parents", problem.parents, (batch, num_drafts), _INDEX, device)
    if problem.draft_logits is not None:
        _check_logits("draft_logits", problem.draft_logits, (batch, num_drafts, None), device)
        _check_draft_vocab(problem.draft_vocab, problem.draft_logits)
    if problem.draft_vocab is not None and problem.draft_vocab.vocab_size != logits.shape[-1]:
        raise ValueError(
            f"draft_vocab is for a vocabulary of {problem.draft_vocab.vocab_size}, "
            f"but target_logits has {logits.shape[-1]} columns"
        )
    _check_edits(problem)
    _check_rule(problem)


def check_output(out: VerifyOutput, problem: Problem) -> None:
    """Raises unless `out` has exactly the buffers that the call fills."""
    batch, num_drafts = problem.draft_tokens.shape
    layout = VerifyOutput.layout(batch, num_drafts, problem.params, problem.relaxed is not None)
    for name, buffer in vars(out).items():
        if name in layout:
            shape, dtype = layout[name]
            _check(f"out.{name}", buffer, shape, (dtype,), problem.params.device)
            if not buffer.is_contiguous():
                raise ValueError(f"out.{name} must be contiguous")
        elif buffer is not None:
            raise ValueError(f"out.{name} must be None, as this call would not fill it")


def check_drafting(
    draft_logits: Tensor,
    params: SamplingBatch,
    positions: Tensor,
    method: Method,
    slots: Tensor | None,
    draft_vocab: DraftVocab | None,
    depth: int | None,
) -> None:
    """Raises unless `sample_drafts` can honour every argument."""
    _check_params(params)
    _check_logits("draft_logits", draft_logits, (None, None), params.device)
    _check_requests(len(draft_logits), params, positions, slots, method)
    _check_draft_vocab(draft_vocab, draft_logits)
    if depth is None and method == "block":
        raise ValueError(
            'method="block" needs depth=, the index of this draft within its step: block '
            "verification looks at drafts that it refuses, so their noise can't be used again"
        )
    if depth is not None and not 0 <= depth < MAX_DRAFTS:
        raise ValueError(f"depth must be in 0..{MAX_DRAFTS - 1}, got {depth}")


def _check(
    name: str, tensor: object, shape: Shape, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but params is on {device}")
    check_tensor(name, tensor, shape)


def _check_logits(name: str, logits: Tensor, shape: Shape, device: torch.device) -> None:
    _check(name, logits, shape, _FLOAT, device)
    if logits.shape[-1] == 0:
        raise ValueError(f"{name} has an empty vocabulary")
    _check_unit_stride(name, logits)


def _check_unit_stride(name: str, tensor: Tensor) -> None:
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} must have stride 1 along the vocabulary, got {tensor.stride()}")


def _check_params(params: object) -> None:
    if not isinstance(params, SamplingBatch):
        raise TypeError(
            f"params must be a SamplingBatch, got {type(params).__name__}: "
            "see SamplingBatch.from_params"
        )


def _check_requests(
    batch: int, params: SamplingBatch, positions: Tensor, slots: Tensor | None, method: Method
) -> None:
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}, got {method!r}")
    _check("positions", positions, (batch,), _INDEX, params.device)
    if slots is not None:
        _check("slots", slots, (batch,), _INDEX, params.device)
    elif batch > params.num_slots:
        raise ValueError(f"params has {params.num_slots} slots for {batch} requests")


def _check_draft_vocab(draft_vocab: DraftVocab | None, draft_logits: Tensor) -> None:
    if draft_vocab is None:
        return
    _check("draft_vocab", draft_vocab.target_ids, (None,), _INDEX, draft_logits.device)
    if draft_logits.shape[-1] < len(draft_vocab.target_ids):
        raise ValueError(
            f"draft_logits has {draft_logits.shape[-1]} columns, "
            f"but draft_vocab has {len(draft_vocab.target_ids)} tokens"
        )


def _check_edits(problem: Problem) -> None:
    params = problem.params
    *rows, vocab_size = problem.target_logits.shape
    if params.min_vocab_size > vocab_size:
        raise ValueError(
            f"logit_bias names token {params.min_vocab_size - 1}, "
            f"outside a vocabulary of {vocab_size}"
        )
    if problem.counts is not None:
        table = (params.num_slots, vocab_size)
        _check("history", problem.counts, table, (torch.int32,), params.device)
    elif Feature.PENALTIES in params.features:
        raise ValueError("a request has penalties, so verify needs history=TokenCounts(...)")
    if problem.bitmask is not None:
        shape = (*rows, math.ceil(vocab_size / 32))
        _check("bitmask", problem.bitmask, shape, (torch.int32,), params.device)
        _check_unit_stride("bitmask", problem.bitmask)


def _check_rule(problem: Problem) -> None:
    method, forced = problem.method, problem.forced_acceptance
    uses_ratios = method != "match" and problem.draft_logits is not None
    if problem.parents is not None and (uses_ratios or method == "block"):
        raise ValueError(
            f'method="{method}" verifies chains, and is biased on a pruned tree: pass '
            'parents=None for a chain, or verify the tree with method="match"'
        )
    if (problem.relaxed is None) != (problem.thinking is None):
        raise ValueError("relaxed and thinking must be given together")
    if problem.relaxed is not None:
        shape = problem.positions.shape
        _check("thinking", problem.thinking, shape, (torch.bool,), problem.params.device)
        if uses_ratios:
            raise ValueError(f'relaxed acceptance can\'t be combined with method="{method}"')
        if forced is not None:
            raise ValueError("relaxed acceptance can't be combined with forced_acceptance")
    if forced is not None and not 0 <= forced < math.inf:
        raise ValueError(f"forced_acceptance must be finite and at least 0, got {forced}")
    if problem.max_depth < 0:
        raise ValueError(f"max_depth must be at least 0, got {problem.max_depth}")
