"""Seeded random calls, with every option in play, agree with the oracle token for token."""

import math
import random

import numpy as np
import pytest
import torch

from forerun.config.sampling import SamplingParams
from forerun.kernels import backend
from forerun.kernels.verify import (
    DraftVocab,
    RelaxedAcceptance,
    SamplingBatch,
    TokenCounts,
    sample_drafts,
    verify,
)
from tests.kernels.verify import oracle
from tests.kernels.verify.support import pack_bitmask

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


class Call:
    """A random call. A few favourite tokens dominate its rows, so that drafts are often right."""

    def __init__(self, seed, method, batch):
        self.rng = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.method, self.batch = method, batch
        self.vocab = rng.choice([3, 33, 256, 257, 700, 1100])
        self.dtype, self.index_dtype = rng.choice(DTYPES), rng.choice([torch.int32, torch.int64])
        self.is_tree = method == "match" and self.maybe(0.6)
        self.width = rng.choice([4, 7] if self.is_tree else [0, 1, 2, 3, 3, 4])
        self.max_depth = rng.choice([self.width] * 4 + [2])
        self.is_packed, self.is_masked = self.maybe(0.4), self.maybe(0.3)
        self.is_plain = self.maybe(0.25)
        self.favourites = rng.sample(range(self.vocab), 3)
        self.forced = rng.choice([0, 1.5, 9]) if self.maybe(0.12) else None
        self.relaxed = None
        if method == "match" and self.forced is None and self.maybe(0.3):
            self.relaxed = RelaxedAcceptance(rng.choice([2, 5]), 0.5, *self.favourites[:2])
        self.draft_ids = list(range(rng.choice([self.vocab, self.vocab - 1, self.vocab + 300])))
        self.is_mapped = self.maybe(0.3)
        if self.is_mapped:
            some = rng.sample(range(self.vocab), self.vocab // 3)
            self.draft_ids = sorted({*self.favourites[1:], *some})
        self.requests = [self.random_request() for _ in range(batch)]

    def maybe(self, probability):
        return self.rng.random() < probability

    def random_params(self):
        rng = self.rng
        seed = rng.getrandbits(64) - rng.choice([0, 2**63])
        temperature = rng.choice([0, 0.6, 1, 1, 2.5] if self.is_plain else [0, 0.3, 1, 1, 1.7])
        choices = {
            "top_k": rng.choice([1, 2, 20, 200, 5000]),
            "top_p": rng.uniform(0.2, 0.999),
            "min_p": rng.uniform(0, 0.3) ** 2,
            "repetition_penalty": rng.uniform(0.7, 1.5),
            "presence_penalty": rng.uniform(-1, 1),
            "frequency_penalty": rng.uniform(-1, 1),
            "logit_bias": {rng.choice(self.favourites): -1.5, rng.randrange(self.vocab): 4.0},
            "min_tokens": rng.randrange(1, 7),
            "logprobs": rng.choice([0, 2, 5]),
        }
        chosen = {name: value for name, value in choices.items() if self.maybe(0.3)}
        options = {} if self.is_plain else chosen
        stops = self.favourites[:1]
        return SamplingParams(temperature=temperature, seed=seed, stop_token_ids=stops, **options)

    def random_rows(self, count, width):
        rows = torch.randn(count, width, generator=self.generator, dtype=torch.float64)
        rows = rows * self.rng.choice([0.2, 1, 2]) + self.rng.choice([-20, -5, 0, 9])
        if self.maybe(0.3):
            rows = (rows * 2).round() / 2
        rows[:, [token for token in self.favourites if token < width]] += self.rng.choice([3, 7, 9])
        for row in rows:
            if self.maybe(0.1):
                row[self.rng.randrange(width)] = self.rng.choice([math.nan, math.inf, -math.inf])
        return rows.to(self.dtype).float().double().numpy()

    def random_request(self):
        rng, params = self.rng, self.random_params()
        count = rng.randint(0, self.width) if self.is_packed and self.maybe(0.5) else self.width
        prompt, output = rng.choices(self.favourites[1:], k=2), rng.choices(self.favourites, k=3)
        start = rng.choice([2, 2**30])
        request = oracle.Request(
            params,
            position=start + len(output),
            logits=self.random_rows(count + 1, self.vocab),
            drafts=rng.choices(self.favourites, k=count),
            parents=[rng.randint(j // 3, j // 2) if self.is_tree else j for j in range(count)],
            prompt=prompt,
            output=output,
            first_stop_position=start + params.min_tokens,
            thinking=self.relaxed is not None and self.maybe(0.7),
        )
        if self.is_masked:
            request.allowed = torch.rand(count + 1, self.vocab, generator=self.generator) < 0.8
            request.allowed = request.allowed.numpy()
        if self.method != "match":
            self.add_sampled_drafts(request)
        if count and self.maybe(0.2):
            request.drafts[rng.randrange(count)] = rng.choice([-1, -7, self.vocab, 2**31 - 1])
        if count and self.is_tree and self.maybe(0.2):
            request.parents[rng.randrange(count)] = rng.choice([-1, count, 999])
        return request

    def add_sampled_drafts(self, request):
        span = self.vocab if self.is_mapped else len(self.draft_ids)
        rows = self.random_rows(len(request.drafts), span)
        if self.maybe(0.7):
            # Close to the target, for long runs and small residuals.
            shared = min(span, self.vocab)
            rows = rows / 8 + np.nan_to_num(request.logits[:-1, :1], posinf=0, neginf=0) - 3
            rows[:, :shared] += request.logits[:-1, :shared] - rows[:, :1].round()
            rows = torch.from_numpy(rows).to(self.dtype).float().double().numpy()
        request.draft_logits = np.full_like(rows, -math.inf)
        request.draft_logits[:, self.draft_ids] = rows[:, self.draft_ids]
        for depth, row in enumerate(request.draft_logits):
            request.drafts[depth] = self.expected_draft(request, row, depth)

    @staticmethod
    def expected_draft(request, row, depth):
        q = oracle.distribution(row, request.params)
        position, stream = request.position + depth, oracle.DRAFT + depth
        return 0 if q is None else oracle.draw(q, request.params, position, stream)

    def strided(self, parts, rows, dtype, device, packed=False):
        """`parts`, one per request, as a view into a larger tensor full of rubbish."""
        width, spare = parts[0].shape[1], self.rng.choice([0, 3, 16])
        rubbish = math.nan if dtype.is_floating_point else 0
        parts = [torch.as_tensor(part).to(dtype) for part in parts]
        groups = [torch.cat(parts)] if packed else parts
        rows = len(groups[0]) if packed else rows
        shape = (len(groups), rows + self.rng.choice([0, 1]), width + spare)
        whole = torch.full(shape, rubbish, dtype=dtype)
        for index, group in enumerate(groups):
            whole[index, : len(group), spare:] = group
        view = whole.to(device)[:, :rows, spare:]
        return view[0] if packed else view

    def arguments(self, device):
        requests, width = self.requests, self.width

        def indices(values):
            return torch.tensor(values, dtype=self.index_dtype, device=device)

        def padded(lists, filler):
            return indices([row + [filler] * (width - len(row)) for row in lists])

        def target_rows(parts, dtype):
            return self.strided(parts, width + 1, dtype, device, self.is_packed)

        slots = self.rng.sample(range(self.batch + 2), self.batch)
        params = SamplingBatch(self.batch + 2, device)
        history = TokenCounts(self.batch + 2, self.vocab, device)
        for slot, request in zip(slots, requests, strict=True):
            params.set(slot, request.params, prompt_len=request.position - len(request.output))
            history.reset(slot, request.prompt, request.output)
        arguments = {
            "target_logits": target_rows([request.logits for request in requests], self.dtype),
            "draft_tokens": padded([request.drafts for request in requests], self.favourites[0]),
            "params": params,
            "positions": indices([[request.position, 0] for request in requests])[:, 0],
            "method": self.method,
            "slots": indices(slots),
            "history": history,
            "forced_acceptance": self.forced,
            "max_depth": self.max_depth,
        }
        if self.is_tree:
            arguments["parents"] = padded([request.parents for request in requests], 0)
        if self.is_packed:
            arguments["offsets"] = indices(np.cumsum([0] + [len(r.logits) for r in requests]))
        if self.is_masked:
            masks = [pack_bitmask(torch.from_numpy(request.allowed)) for request in requests]
            arguments["bitmask"] = target_rows(masks, torch.int32)
        if self.relaxed:
            thinking = torch.tensor([request.thinking for request in requests], device=device)
            arguments |= {"relaxed": self.relaxed, "thinking": thinking}
        if self.method != "match":
            parts = [request.draft_logits[:, self.draft_ids] for request in requests]
            arguments["draft_logits"] = self.strided(parts, width, self.dtype, device)
            if self.is_mapped:
                arguments["draft_vocab"] = DraftVocab(indices(self.draft_ids), self.vocab)
        return arguments

    def expected(self, request):
        if self.method == "match":
            return oracle.match(request, self.max_depth, self.forced, self.relaxed)
        return oracle.ratio_test(request, self.max_depth, self.method == "block", self.forced)


def check_logprobs(out, index, request, expected):
    count = out.top_tokens.shape[2]
    own = np.zeros(out.tokens.shape[1])
    top_values = np.full((len(own), count), -math.inf)
    top_tokens = np.full((len(own), count), -1)
    for depth in range(len(expected.tokens) - expected.error):
        values, best = oracle.logprobs(request.logits[expected.path[depth]], count)
        own[depth] = values[expected.tokens[depth]]
        top_tokens[depth, : len(best)], top_values[depth, : len(best)] = best, values[best]
    np.testing.assert_allclose(out.logprobs[index].cpu(), own, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(out.top_logprobs[index].cpu(), top_values, atol=1e-5, rtol=1e-5)
    np.testing.assert_array_equal(out.top_tokens[index].cpu(), top_tokens)


def check(call, device):
    arguments = call.arguments(device)
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    out = verify(**arguments)

    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    assert not arguments["params"].arrivals.any()
    for index, request in enumerate(call.requests):
        expected = call.expected(request)
        padding = [-1] * (call.width + 1 - len(expected.tokens))
        assert out.tokens[index].tolist() == expected.tokens + padding
        assert out.path[index].tolist() == expected.path + padding
        assert out.lengths[index] == len(expected.tokens)
        assert out.error[index] == expected.error
        if call.relaxed:
            assert out.thinking[index] == expected.thinking
        if out.logprobs is not None:
            check_logprobs(out, index, request, expected)
    return arguments


def check_first_drafts(call, arguments):
    tokens = sample_drafts(
        arguments["draft_logits"][:, 0],
        arguments["params"],
        arguments["positions"],
        call.method,
        slots=arguments["slots"],
        draft_vocab=arguments.get("draft_vocab"),
        depth=0,
    )
    for token, request in zip(tokens.tolist(), call.requests, strict=True):
        if request.drafts:
            assert token == call.expected_draft(request, request.draft_logits[0], 0)


@pytest.mark.parametrize("group", range(3))
@pytest.mark.parametrize("method", ["match", "rejection", "block"])
def test_agrees_with_oracle(device, set_schedule, method, group):
    set_schedule(["serial", "parallel", "skipping"][group])
    # The interpreter is slow, and a GPU compiles afresh for nearly every call.
    calls = 6 if backend.uses_triton(torch.zeros(1, device=device)) else 60
    batch = 3 if calls == 6 and device.type == "cpu" else 8
    for seed in range(1000 * group, 1000 * group + calls):
        print(f"Call({seed}, {method!r}, {batch})")
        call = Call(seed, method, batch)
        arguments = check(call, device)
        if method != "match" and call.width:
            check_first_drafts(call, arguments)
