"""Small inputs with known answers, on every back end."""

import math

import pytest
import torch

from forerun.config.sampling import SamplingParams
from forerun.kernels.verify import (
    DraftVocab,
    RelaxedAcceptance,
    SamplingBatch,
    TokenCounts,
    VerifyOutput,
    sample_drafts,
)
from forerun.kernels.verify.torch_backend import noise
from tests.kernels.verify.support import certain, emitted, pack_bitmask, run, sampling_batch

METHODS = ["match", "rejection", "block"]
NAN, INF = math.nan, math.inf


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("best", "drafts", "expected"),
    [
        ([[1], [3], [3], [6]], [[], [], [], []], [[1], [3], [3], [6]]),
        ([[1, 3, 2, 4]], [[1, 3, 4]], [[1, 3, 2]]),
        ([[1, 3], [4, 6]], [[1], [5]], [[1, 3], [4]]),
    ],
)
def test_greedy_chains(device, best, drafts, expected):
    assert emitted(run(device, certain(best), drafts)) == expected


def test_prefill_beside_decode(device):
    out = run(device, certain([1, 4, 6]), [[1], [4]], offsets=[0, 1, 3])
    assert out.tokens.tolist() == [[1, -1], [4, 6]]


def test_very_ragged_chains_draw_what_padded_ones_do(device):
    counts, logits = [0, 5, 0, 2, 0], randn(5, 6, 12).to(device)
    params = sampling_batch(device, 5, temperature=2, frequency_penalty=1, seed=3)
    options = {"positions": [3, 9, 4, 1, 7], "history": TokenCounts(5, 12, device)}
    # Each round makes one more draft the token that is drawn there.
    drafts = torch.full((5, 5), -1, device=device)
    for depth in range(6):
        padded = run(device, logits, drafts, params, **options)
        for request in (index for index, count in enumerate(counts) if depth < count):
            drafts[request, depth] = padded.tokens[request, depth]
    rows = torch.cat([each[: count + 1] for each, count in zip(logits, counts, strict=True)])
    packed = run(device, rows, drafts, params, offsets=[0, 1, 7, 8, 11, 12], **options)
    assert packed.lengths.tolist() == [count + 1 for count in counts]
    assert emitted(packed) == emitted(padded)


def test_empty_batch(device):
    params = sampling_batch(device)
    out = run(device, torch.zeros(0, 3, 8), torch.zeros(0, 2), params, [])
    assert out.tokens.shape == (0, 3)


@pytest.mark.parametrize("method", METHODS)
def test_an_argmax_tie_takes_the_lowest_id(device, method):
    logits = torch.zeros(2, 2, 600)
    logits[..., [301, 302, 599]] = 3
    params = SamplingBatch.from_params([SamplingParams(temperature=t) for t in (0, 1)], device)
    out = run(device, logits, [[302], [0]], params, draft_logits=logits[:, :1], method=method)
    assert emitted(out)[0] == [301]
    assert emitted(run(device, logits[:1], [[302]])) == [[301]]


@pytest.mark.parametrize("method", ["rejection", "block"])
def test_an_impossible_draft_fails_even_the_lowest_uniform(monkeypatch, method):
    monkeypatch.setattr(noise, "_mix", torch.zeros_like)
    logits, draft_logits = [[[-INF, 0], [0, 0]]], [[[0.0, 0.0]]]
    out = run("cpu", logits, [[0]], {"temperature": 1}, draft_logits=draft_logits, method=method)
    assert emitted(out) == [[1]]


def test_the_noise_is_fixed(device):
    params = sampling_batch(device, 3, seed=7)
    out = run(device, torch.zeros(3, 1, 1000), [[]] * 3, params, [0, 1, 2**31 + 5])
    assert emitted(out) == [[227], [396], [964]]


def test_match_gives_the_tokens_of_plain_decoding(device):
    logits, options = randn(4, 300).mul(2).double(), {"seed": 3, "top_p": 0.9}
    plain = run(device, logits[:, None], [[]] * 4, options, [10, 11, 12, 13]).tokens[:, 0].tolist()
    wrong = (plain[2] + 1) % 300
    chains = run(
        device, logits.expand(2, -1, -1), [plain[:3], [*plain[:2], wrong]], options, [10] * 2
    )
    assert emitted(chains) == [plain, plain[:3]]
    drafts, parents = [[wrong, plain[0], wrong, plain[1], plain[2]]], [[0, 0, 2, 2, 4]]
    tree = run(device, logits[None, [0, 1, 1, 2, 2, 3]], drafts, options, [10], parents=parents)
    assert emitted(tree) == [plain]
    assert tree.path.tolist() == [[0, 2, 4, 5, -1, -1]]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_perfect_drafter_shares_the_targets_noise(device, mapped):
    ids = torch.arange(0, 900, 3 if mapped else 1, device=device)
    logits = torch.full((3, 1, 900), -INF, device=device)
    logits[..., ids] = randn(len(ids)).to(device)
    params, positions = sampling_batch(device, 3, top_k=100), torch.tensor([5, 5, 6], device=device)
    vocab = DraftVocab(ids, 900) if mapped else None
    drafts = sample_drafts(logits[:, 0, ids], params, positions, draft_vocab=vocab)
    assert drafts.tolist() == run(device, logits, [[]] * 3, params, [5, 5, 6]).tokens[:, 0].tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_draft_sampler_stays_in_range_on_bad_rows(device, temperature):
    logits = torch.tensor([[NAN, 1, 0], [-INF, -INF, -INF], [0, INF, 0], [-INF, 0, -INF]])
    params = sampling_batch(device, 4, temperature=temperature)
    vocab = DraftVocab(torch.tensor([2, 3, 5], device=device), 6)
    positions = torch.zeros(4, dtype=torch.int32, device=device)
    assert sample_drafts(logits.to(device), params, positions, draft_vocab=vocab).tolist() == [
        0,
        0,
        0,
        3,
    ]


def test_a_seed_gives_the_same_tokens_in_any_company(device):
    logits = randn(5, 1, 500)
    alone = run(device, logits[4:], [[]], {"seed": 7})
    others = [SamplingParams(top_k=3), SamplingParams(temperature=0)] * 2
    params = SamplingBatch.from_params([*others, SamplingParams(seed=7)], device)
    assert emitted(run(device, logits, [[]] * 5, params))[4:] == emitted(alone)


def test_a_tree_of_256_drafts(device, set_schedule):
    if device.type == "cpu":
        set_schedule("serial")
    parents, drafts = [j // 4 for j in range(256)], [j % 4 for j in range(256)]
    best = [2] * 63 + [3] * 194
    out = run(device, certain([best]), [drafts], parents=[parents])
    assert emitted(out) == [[2, 2, 2, 3, 3]]
    assert out.path[0, :6].tolist() == [0, 3, 15, 63, 256, -1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_bad_rows_flag_their_request_alone(device, method, temperature):
    logits = certain([[1, 2]] * 6, vocab=5)
    logits[0, 0], logits[1, 0], logits[2, 0, 4], logits[3, 1, 0] = NAN, -INF, INF, NAN
    logits[4, 1] = NAN
    drafts, options = [[1], [1], [1], [1], [3], [1]], {"temperature": temperature}
    out = run(device, logits, drafts, options, draft_logits=certain(drafts, 5), method=method)
    assert out.error.tolist() == [True, True, True, True, False, False]
    assert emitted(out) == [[0], [0], [0], [1, 0], [1], [1, 2]]


def test_a_mask_does_not_hide_a_nan(device):
    bitmask = pack_bitmask(torch.tensor([[[False, True]], [[False, False]]]))
    out = run(device, [[[NAN, 0]], [[1, 0]]], [[], []], bitmask=bitmask)
    assert out.error.tolist() == [True, True]


def test_offsets_without_a_root_flag_their_request(device):
    out = run(device, certain([1, 2, 3]), [[7], [1], [7]], offsets=[0, 0, 2, 9])
    assert out.error.tolist() == [True, False, True]
    assert emitted(out) == [[0], [1, 2], [0]]


def test_penalties_count_the_drafts_and_the_history(device):
    logits, options = [[[2, 1.5, 0]] * 4], {"temperature": 0, "frequency_penalty": 1}
    history = TokenCounts(1, 3, device)
    first = run(device, logits, [[0, 0, 0]], options, history=history)
    history.add(torch.tensor([0], device=device), first.tokens, first.lengths)
    second = run(device, logits, [[0, 0, 0]], options, history=history)
    assert emitted(first) == emitted(second) == [[0, 1]]


def test_penalties_ignore_drafts_on_other_branches(device):
    logits = [[[0, 0, 1.0], [0, 0, 0], [1, 0.5, 2]]]
    options, history = {"temperature": 0, "presence_penalty": 2}, TokenCounts(1, 3, device)
    out = run(device, logits, [[0, 2]], options, parents=[[0, 0]], history=history)
    assert emitted(out) == [[2, 0]]


def test_only_the_repetition_penalty_counts_the_prompt(device):
    penalties = [{"repetition_penalty": 2}, {"presence_penalty": 2, "frequency_penalty": 2}]
    params = SamplingBatch.from_params(
        [SamplingParams(temperature=0, **p) for p in penalties], device
    )
    history = TokenCounts.from_tokens([[0], [0]], vocab_size=2, device=device)
    assert emitted(run(device, [[[3, 2.0]]] * 2, [[], []], params, history=history)) == [[1], [0]]


def test_min_tokens_ends_within_a_run(device):
    params = SamplingBatch(1, device)
    options = SamplingParams(temperature=0, min_tokens=3, stop_token_ids=[1], logit_bias={1: 5})
    params.set(0, options, prompt_len=10, eos_token_ids=[0, 99])
    assert emitted(run(device, [[[3.0, 0, 1]] * 4], [[2, 2, 2]], params, [11])) == [[2, 2, 1]]


def test_the_most_biases_that_a_request_may_have(device):
    biases = dict.fromkeys(range(0, 2048, 2), -1.0) | {2046: 1.0}
    assert emitted(
        run(device, torch.zeros(1, 1, 2100), [[]], {"temperature": 0, "logit_bias": biases})
    ) == [[2046]]


def test_a_banned_sequence_masks_the_row_after_its_prefix(device):
    logits = [[[0, 5, 0, 0.0], [0, 0, 5, 4], [5, 0, 0, 0]]]
    allowed = torch.ones(1, 3, 4, dtype=torch.bool)
    allowed[0, 1, 2] = False
    assert emitted(run(device, logits, [[1, 2]], bitmask=pack_bitmask(allowed))) == [[1, 3]]


@pytest.mark.parametrize("method", METHODS)
def test_a_grammar_starts_within_a_run(device, method):
    end, other, brace = 5, 6, 63
    allowed = torch.ones(1, 3, 70, dtype=torch.bool)
    allowed[0, 1], allowed[0, 2] = torch.arange(70) == brace, False
    logits = certain([[end, other, other]], vocab=70)
    keywords = {"bitmask": pack_bitmask(allowed), "draft_logits": logits[:, :2], "method": method}
    out = run(device, logits, [[end, other]], {"temperature": 1}, **keywords)
    assert emitted(out) == [[end, brace]]
    assert not out.error.any()


def test_logprobs_of_accepted_replacement_and_bonus_tokens(device):
    p, q = torch.tensor([0.75, 0.25]).log(), torch.tensor([0.25, 0.75]).log()
    options, drafts = {"temperature": 0.9, "logprobs": 3}, [[0], [1], [1], [1]]
    keywords = {"draft_logits": q.expand(4, 1, 2), "method": "rejection"}
    out = run(device, p.expand(4, 2, 2), drafts, options, **keywords)
    assert set(out.lengths.tolist()) == {1, 2}
    is_token = out.tokens.cpu() >= 0
    torch.testing.assert_close(out.logprobs.cpu(), p[out.tokens.cpu().long()] * is_token)
    assert out.top_tokens.cpu()[is_token].unique(dim=0).tolist() == [[0, 1, -1]]


@pytest.mark.parametrize(
    ("forced", "drafts", "length"), [(0, 4, 1), (1, 4, 2), (4, 4, 5), (10, 2, 3), (9.5, 2, 3)]
)
def test_forced_acceptance(device, forced, drafts, length):
    logits, offsets = certain([1] * (drafts + 2)), [0, 1, drafts + 2]
    token = 2 if forced else 1
    out = run(device, logits, [[token] * drafts] * 2, offsets=offsets, forced_acceptance=forced)
    assert emitted(out) == [[1], [token] * (length - 1) + [1]]


@pytest.mark.parametrize(
    ("thinking", "drafts", "topk", "delta", "expected", "still_thinking"),
    [
        (False, [1, 1], 3, 0.5, [0], False),
        (True, [1, 1], 3, 0.5, [1, 1, 0], True),
        (True, [1, 3], 3, 0.5, [1, 0], True),
        (True, [1, 1], 3, 0.05, [0], True),
        (True, [2, 1], 3, 0.5, [2, 0], False),
    ],
    ids=["not-thinking", "near-best", "outside-topk", "outside-delta", "ends-within-the-run"],
)
def test_relaxed_acceptance(device, thinking, drafts, topk, delta, expected, still_thinking):
    logits = torch.tensor([[[0.4, 0.3, 0.2, 0.1]] * 3]).log()
    relaxed = RelaxedAcceptance(topk, delta, begin_token=3, end_token=2)
    out = run(device, logits, [drafts], relaxed=relaxed, thinking=[thinking])
    assert emitted(out) == [expected]
    assert out.thinking.tolist() == [still_thinking]


def test_thinking_begins_within_a_run(device):
    logits = torch.tensor([[[0.1, 0.2, 0.7], [0.5, 0.4, 0.1], [0.5, 0.4, 0.1]]]).log()
    relaxed = RelaxedAcceptance(2, 0.2, begin_token=2, end_token=9)
    out = run(device, logits, [[2, 1]], relaxed=relaxed, thinking=[False])
    assert (emitted(out), out.thinking.tolist()) == ([[2, 1, 0]], [True])


@pytest.mark.parametrize("name", ["serial", "parallel"])
def test_a_path_may_leap_over_many_nodes(device, set_schedule, name):
    set_schedule(name)
    # Only drafts 33 and 69 exist, so the path is rows 0, 34 and 70.
    drafts, parents, wanted = [-1] * 70, [0] * 70, [0] * 71
    drafts[33], drafts[69], parents[69] = 5, 6, 34
    wanted[0], wanted[34], wanted[70] = 5, 6, 7
    out = run(device, certain([wanted]), [drafts], parents=[parents])
    assert out.tokens.tolist() == [[5, 6, 7] + [-1] * 68]
    assert out.path.tolist() == [[0, 34, 70] + [-1] * 68]


def test_fills_every_element_of_the_callers_buffers(device):
    params = sampling_batch(device, temperature=0, logprobs=1)
    buffers = VerifyOutput.empty(1, 3, params)
    out = run(device, certain([[1, 2, 3, 4]]), [[1, 2, 3]], params, max_depth=1, out=buffers)
    assert out is buffers
    assert out.tokens.tolist() == out.top_tokens[..., 0].tolist() == [[1, 2, -1, -1]]
    assert out.logprobs.tolist() == [[0, 0, 0, 0]]
    assert out.top_logprobs[..., 0].tolist() == [[0, 0, -INF, -INF]]
