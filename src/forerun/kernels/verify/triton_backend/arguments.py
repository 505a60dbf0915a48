"""The kernels' arguments, in groups. A field that is None compiles its feature out.

A field is a tensor or a number on the host, and a pointer or a scalar in a kernel.
"""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """The requests, their `SamplingBatch`, and the call's working memory."""

    floats: Any
    ints: Any
    num_slots: Any
    features: Any
    num_logprobs: Any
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
