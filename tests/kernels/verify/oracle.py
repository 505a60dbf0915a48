"""The verifier as docs/verify.md states it, in float64, one request at a time.

It shares no code with the library: it sorts, takes logarithms and hashes Python integers.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

TARGET, ACCEPT, FORCED, DRAFT = range(4)
GAMMA = 0x9E3779B97F4A7C15


def mix(z):
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def uniforms(seed, position, stream, indices):
    state = mix(mix(seed + GAMMA) + GAMMA * (position + 2**32 * stream))
    bits = [mix(state + GAMMA * (index + 1)) >> 1 | 1 for index in indices]
    rounded = np.array(bits, np.int64).astype(np.float32).astype(np.float64)
    return np.minimum(rounded / 2**63, 1 - 2**-24)


def gumbel_max(weights, seed, position, stream, first_index):
    u = uniforms(seed, position, stream, range(first_index, first_index + len(weights)))
    with np.errstate(divide="ignore"):
        return int(np.argmax(np.log(weights) - np.log(-np.log1p(-u))))


def draw(weights, params, position, stream=TARGET):
    if params.temperature == 0:
        return int(np.argmax(weights))
    blocks = np.split(weights, range(256, len(weights), 256))
    block = gumbel_max([block.sum() for block in blocks], params.seed, position, stream, 256)
    return 256 * block + gumbel_max(blocks[block], params.seed, position, stream, 0)


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def distribution(logits, params):
    """Probabilities after temperature and truncation, or None for a bad row."""
    if not np.isfinite(logits.max()):
        return None
    if params.temperature == 0:
        return (np.arange(len(logits)) == np.argmax(logits)).astype(float)
    p = softmax(logits / params.temperature)
    order = np.argsort(-logits)
    if 0 < params.top_k < len(logits):
        p[logits < logits[order[params.top_k - 1]]] = 0
    if params.top_p < 1:
        last = np.argmax(np.cumsum(p[order]) >= params.top_p * p.sum())
        p[logits < logits[order[last]]] = 0
    p[p < params.min_p * p.max()] = 0
    return p / p.sum()


@dataclass
class Request:
    """Draft logits, if any, are indexed by target id."""

    params: object
    position: int
    logits: np.ndarray
    drafts: list
    parents: list
    draft_logits: np.ndarray | None = None
    allowed: np.ndarray | None = None
    prompt: list = field(default_factory=list)
    output: list = field(default_factory=list)
    first_stop_position: int = 0
    thinking: bool = False

    def edited(self, row, path):
        logits, params = self.logits[row].copy(), self.params
        with np.errstate(invalid="ignore"):
            for token, bias in (params.logit_bias or {}).items():
                logits[token] += bias
            if self.position + len(path) < self.first_stop_position:
                logits[list(params.stop_token_ids)] -= math.inf
            if self.allowed is not None:
                logits[~self.allowed[row]] -= math.inf
        counts = Counter(self.output + path)
        for token in {*self.prompt, *counts}:
            penalty = params.repetition_penalty
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        for token, count in counts.items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        return logits

    def forced_count(self, forced):
        (u,) = uniforms(self.params.seed, self.position, FORCED, [0])
        return int(forced) + (u < forced % 1)

    def children(self, row):
        vocab = range(self.logits.shape[1])
        later = range(row, len(self.drafts))
        return [j for j in later if self.parents[j] == row and self.drafts[j] in vocab]


@dataclass
class Result:
    tokens: list
    path: list
    error: bool
    thinking: bool = False


def near_best(logits, token, params, relaxed):
    p = softmax(logits / (params.temperature or 1))
    rank = (logits > logits[token]).sum()
    return logits[token] > -math.inf and rank < relaxed.topk and p.max() - p[token] <= relaxed.delta


def match(request, max_depth, forced=None, relaxed=None):
    tokens, path, thinking = [], [0], request.thinking
    while True:
        logits = request.edited(path[-1], tokens)
        p = distribution(logits, request.params)
        token = 0 if p is None else draw(p, request.params, request.position + len(tokens))
        children = request.children(path[-1]) if p is not None and len(tokens) < max_depth else []
        if forced is not None:
            accepted = children if len(tokens) < request.forced_count(forced) else []
        else:
            accepted = [j for j in children if request.drafts[j] == token]
        if relaxed and thinking:
            drafts, params = request.drafts, request.params
            accepted += [j for j in children if near_best(logits, drafts[j], params, relaxed)]
        tokens.append(request.drafts[accepted[0]] if accepted else token)
        if relaxed and tokens[-1] in (relaxed.begin_token, relaxed.end_token):
            thinking = tokens[-1] == relaxed.begin_token
        if not accepted:
            return Result(tokens, path, p is None, thinking)
        path.append(accepted[0] + 1)


def ratio_test(request, max_depth, block, forced=None):
    params, drafts = request.params, request.drafts[:max_depth]
    if params.temperature == 0:
        return match(request, max_depth, forced)
    vocab = request.logits.shape[1]

    def p_at(row):
        if all(0 <= token < vocab for token in drafts[:row]):
            return distribution(request.edited(row, drafts[:row]), params)
        return None

    def q_at(row):
        """None if the chain ends at `row`."""
        if row == len(drafts) or p_at(row) is None:
            return None
        q = distribution(request.draft_logits[row], params)
        return q if q is not None and 0 <= drafts[row] < len(q) and q[drafts[row]] > 0 else None

    def residual(row, weight):
        q = np.pad(q_at(row), (0, vocab))[:vocab]
        return np.maximum(weight * p_at(row) - q, 0)

    ratios = []
    while (q := q_at(len(ratios))) is not None:
        token = drafts[len(ratios)]
        ratios.append((p_at(len(ratios))[token] if token < vocab else 0) / q[token])
    u = uniforms(params.seed, request.position, ACCEPT, range(len(ratios)))
    weights, count = [1.0] * (len(drafts) + 1), 0
    if block:
        weights[1:] = [0.0] * len(drafts)
        for kept, ratio in enumerate(ratios, 1):
            threshold = weights[kept] = min(1.0, weights[kept - 1] * ratio)
            if kept < len(ratios) and threshold < 1:
                spare = residual(kept, threshold).sum()
                threshold = spare / (spare + 1 - threshold)
            count = kept if u[kept - 1] < threshold else count
    else:
        while count < len(ratios) and u[count] < ratios[count]:
            count += 1
    if forced is not None:
        count = len(match(request, max_depth, forced).tokens) - 1

    p = p_at(count)
    if q_at(count) is not None and residual(count, weights[count]).any():
        p = residual(count, weights[count])
    last = 0 if p is None else draw(p, params, request.position + count)
    return Result([*drafts[:count], last], list(range(count + 1)), p is None)


def logprobs(logits, count):
    """Every token's log-probability, and the `count` best tokens."""
    values = logits - logsumexp(logits)
    best = np.argsort(-logits, kind="stable")[:count]
    return values, [int(token) for token in best if values[token] > -math.inf]
