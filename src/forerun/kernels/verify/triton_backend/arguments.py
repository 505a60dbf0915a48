"""The kernels' arguments, in groups. A field that is None compiles its feature out.

A field is a tensor or a number in Python, and a pointer or a scalar in a kernel. Triton compiles
anew whenever an integer in a tuple starts or stops being 1 or a multiple of 16, and has no switch
for that. So integers that change from step to step are arguments of their own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

FEATURE_BITS = tl.constexpr(8)
"""A kernel's `signature` has the batch's features in these low bits, then its `num_logprobs`."""

kernel = triton.jit(
    do_not_specialize=[
        "signature",
        "num_rows",
        "width",
        "max_depth",
        "splits",
        "skips",
        "noise_stream",
    ]
)


class Batch(NamedTuple):
    """The requests, their `SamplingBatch`, and the call's working memory."""

    floats: Any
    ints: Any
    num_slots: Any
    positions: Any
    slots: Any
    offsets: Any
    drafts: Any
    parents: Any
    arrivals: Any
    scratch: Any


class Source(NamedTuple):
    """Rows of logits, and what is done to them as they are read."""

    logits: Any
    request_stride: Any
    row_stride: Any
    size: Any
    """How many token ids a row spans."""
    columns: Any = None
    biases: Any = None
    counts: Any = None
    bitmask: Any = None
    mask_request_stride: Any = None
    mask_row_stride: Any = None


class Rule(NamedTuple):
    """The two departures from lossless verification."""

    forced_whole: Any = None
    """A float, so that its value compiles nothing."""
    forced_fraction: Any = None
    thinking: Any = None
    relaxed_topk: Any = None
    relaxed_delta: Any = None
    begin_token: Any = None
    end_token: Any = None


class Output(NamedTuple):
    tokens: Any
    lengths: Any
    path: Any
    error: Any
    thinking: Any
