"""What is emitted has the target's distribution, by chi-square through the real draft sampler."""

import itertools
import math

import pytest
import torch

from forerun.kernels.verify import DraftVocab, api
from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.torch_backend import ratio
from tests.kernels.verify.support import Trials, assert_drawn_from, p_value

METHODS = ["match", "rejection", "block"]
DRAWS = 40_000


def log(probabilities):
    return torch.tensor(probabilities).log()


class MarkovModels:
    """A target and a poor drafter over three tokens, each conditioned on the last token."""

    P = ((0.1, 0.5, 0.4), (0.7, 0.2, 0.1), (0.3, 0.3, 0.4))
    Q = ((0.6, 0.4, 0.0), (0.2, 0.2, 0.6), (0.8, 0.1, 0.1))
    LENGTH, DRAFTS = 3, 3

    def exact(self):
        sequences = itertools.product(range(3), repeat=self.LENGTH)
        steps = (itertools.pairwise((0, *sequence)) for sequence in sequences)
        return [math.prod(self.P[last][token] for last, token in step) for step in steps]

    def generate(self, device, method, fresh_noise=True):
        """Each trial's first tokens, over as many steps as they take, as one number."""
        trials = Trials(device, DRAWS, temperature=1)
        p, q = log(self.P).to(device), log(self.Q).to(device)
        text = torch.zeros(DRAWS, 16, dtype=torch.int64, device=device)
        length = torch.ones(DRAWS, 1, dtype=torch.int64, device=device)
        for _ in range(self.LENGTH):
            chain, positions = text.gather(1, length - 1), trials.positions + length[:, 0]
            for j in range(self.DRAFTS):
                arguments = (q[chain[:, -1]], trials.params, positions + j, method)
                draft = api.sample_drafts(*arguments, slots=trials.slots, depth=j * fresh_noise)
                chain = torch.column_stack([chain, draft])
            arguments = (p[chain], chain[:, 1:], trials.params, positions, None, q[chain[:, :-1]])
            out = api.verify(*arguments, method, slots=trials.slots)
            text.scatter_(1, length + torch.arange(4, device=device), out.tokens.long())
            length += out.lengths[:, None]
        return text[:, 1] * 9 + text[:, 2] * 3 + text[:, 3]


@pytest.mark.parametrize("method", METHODS)
def test_whole_sequences(native_device, method):
    models = MarkovModels()
    assert_drawn_from(models.generate(native_device, method), models.exact())


def replace_from_p(monkeypatch):
    # q has three rows and p four.
    row = ratio._row
    monkeypatch.setattr(ratio, "_row", lambda rows, index: row(rows, index) * (rows.shape[1] > 3))


def accept_too_readily(monkeypatch):
    uniforms = ratio.noise.uniforms

    def lenient(key, positions, stream, count):
        return uniforms(key, positions, stream, count) * (0.9 if stream == Stream.ACCEPT else 1)

    monkeypatch.setattr(ratio.noise, "uniforms", lenient)


def draft_with_the_targets_noise(monkeypatch):
    sample = api.sample_drafts
    monkeypatch.setattr(api, "sample_drafts", lambda *args, **kw: sample(*args[:3], "match", **kw))


@pytest.mark.parametrize(
    "fault", [replace_from_p, accept_too_readily, draft_with_the_targets_noise]
)
def test_whole_sequences_expose_a_broken_rule(monkeypatch, fault):
    models = MarkovModels()
    fault(monkeypatch)
    assert p_value(models.generate("cpu", "rejection"), models.exact()) < 1e-9


def test_block_is_biased_if_a_step_reuses_the_last_ones_noise():
    models = MarkovModels()
    assert p_value(models.generate("cpu", "block", fresh_noise=False), models.exact()) < 1e-9


def test_block_accepts_more_than_rejection(native_device):
    trials, p, q = (
        Trials(native_device, 5000),
        log([[0.5, 0.3, 0.2]] * 5),
        log([[0.2, 0.3, 0.5]] * 4),
    )
    drafts = trials.draft(q, "block")
    block, rejection = (
        trials.verify(p, drafts, None, q, m).lengths for m in ("block", "rejection")
    )
    expected = sum(0.7**k for k in range(5))
    assert rejection.float().mean().item() == pytest.approx(expected, abs=0.08)
    assert block.float().mean() > rejection.float().mean() + 0.2


def test_far_tail_of_a_large_vocabulary(native_device):
    """A tenth of the mass is spread over tokens that each have a chance near one in a million."""
    vocab, bands = 150_000, 10
    tail = torch.linspace(1, 4, vocab).log() - math.log(2.5 * vocab * 9)
    target, draft = tail.clone(), tail.flip(0)
    target[7] = draft[7] = 0
    band = torch.arange(vocab) * bands // vocab
    band[7] = bands
    expected = torch.zeros(bands + 1).double().index_add_(0, band, target.double().softmax(0))

    trials = Trials(native_device, 6000)
    drafts = trials.draft(draft[None], "rejection")
    plain = trials.verify(target[None], drafts[:, :0])
    rejection = trials.verify(target.expand(2, -1), drafts, None, draft[None], "rejection")
    for out in (plain, rejection):
        tokens = out.tokens[:, 0].long().cpu()
        assert_drawn_from(band[tokens], expected)
        assert_drawn_from(tokens[tokens != 7] % 256 // 32, [1] * 8)


def test_far_tail_within_a_block(native_device):
    trials, logits = Trials(native_device, 100_000), torch.full((1, 256), -12.0)
    logits[0, 100] = 0
    tokens = trials.verify(logits, []).tokens[:, 0]
    assert_drawn_from(tokens != 100, [1, 255 * math.exp(-12)])


def test_seeds_are_independent_of_their_neighbours(native_device):
    draws = [
        Trials(native_device, DRAWS, seed=seed).verify(torch.zeros(1, 4), []) for seed in (0, 1)
    ]
    assert_drawn_from(draws[0].tokens[:, 0] * 4 + draws[1].tokens[:, 0], [1] * 16)


@pytest.mark.parametrize("method", METHODS)
def test_drafts_picked_deterministically(native_device, method):
    out = Trials(native_device, DRAWS).verify(log([[0.5, 0.5]] * 2), [0], method=method)
    assert_drawn_from(out.tokens[:, 0], [0.5, 0.5])


@pytest.mark.parametrize("method", ["match", "rejection"])
def test_tree_reads_each_nodes_own_row(native_device, method):
    logits = log([[0.5, 0.3, 0.2], [0, 0, 1], [1, 0, 0]])
    out = Trials(native_device, DRAWS).verify(logits, [0, 1], [0, 0], method=method)
    assert_drawn_from(out.tokens[:, 0], [0.5, 0.3, 0.2])
    assert out.tokens.unique(dim=0).tolist() == [[0, 2, -1], [1, 0, -1], [2, -1, -1]]


@pytest.mark.parametrize("method", METHODS)
def test_placeholders_end_the_chain(native_device, method):
    logits = log([[0, 1], [0.5, 0.5], [1, 0], [1, 0]])
    out = Trials(native_device, DRAWS).verify(logits, [1, -1, -1], None, logits[:3], method)
    assert out.lengths.unique().tolist() == [2]
    assert_drawn_from(out.tokens[:, 1], [0.5, 0.5])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_p": 0.25}, [2, 1, 0]),
        ({"logit_bias": {0: -100}}, [0, 3, 1]),
        ({"top_k": 2, "temperature": 0.5}, [4, 1, 0]),
        ({"top_p": 0.8}, [2, 1, 0]),
    ],
    ids=["min_p", "bias", "top_k", "top_p"],
)
def test_options_reach_every_position(native_device, method, options, expected):
    trials = Trials(native_device, 10_000, **options)
    p, q = log([[0.6, 0.3, 0.1]] * 3), log([[0.25, 0.4, 0.35]] * 2)
    out = trials.verify(p, trials.draft(q, method), None, q, method)
    first, second, bonus = out.tokens.T
    assert_drawn_from(first, expected)
    assert_drawn_from(bonus[bonus >= 0], expected)
    assert all(expected[token] for token in second[second >= 0].unique().tolist())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("width", "ids"), [(6, None), (11, None), (5, [1, 4, 7])])
def test_drafter_with_another_vocabulary(native_device, method, width, ids):
    trials, q = Trials(native_device, 10_000), torch.linspace(0, 1, width)[None]
    vocab = ids and DraftVocab(torch.tensor(ids, device=native_device), 8)
    drafts = trials.draft(q, method, draft_vocab=vocab)
    out = trials.verify(torch.zeros(2, 8), drafts, None, q, method, draft_vocab=vocab)
    assert drafts.unique().tolist() == list(ids or range(width))
    assert_drawn_from(out.tokens[:, 0], [1] * 8)


@pytest.mark.parametrize("method", ["rejection", "block"])
@pytest.mark.parametrize(
    "row", [[0, math.nan, 0], [0, math.inf, 0], [-math.inf] * 3, [-math.inf, 0, -math.inf]], ids=str
)
def test_non_finite_draft_logits_cost_only_acceptance(native_device, method, row):
    trials, p = Trials(native_device, 10_000), log([[0.2, 0.3, 0.5]] * 3)
    q = torch.tensor([row, [0.0, 1.0, 0.0]])
    out = trials.verify(p, trials.draft(q, method), None, q, method)
    assert not out.error.any()
    assert_drawn_from(out.tokens[:, 0], [0.2, 0.3, 0.5])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("draft", [-5, 3, 2**32 + 1])
def test_out_of_range_drafts_cost_only_acceptance(native_device, method, draft):
    p, q = log([[0.2, 0.3, 0.5]] * 2), log([[0.8, 0.1, 0.1]])
    out = Trials(native_device, 10_000).verify(p, [draft], None, q, method)
    assert out.lengths.unique().tolist() == [1]
    assert_drawn_from(out.tokens[:, 0], [0.2, 0.3, 0.5])


@pytest.mark.parametrize("method", METHODS)
def test_fractional_forced_acceptance(native_device, method):
    logits = torch.zeros(5, 8)
    trials = Trials(native_device, 12_800)
    out = trials.verify(logits, [1, 2, 3, 4], None, logits[:4], method, forced_acceptance=2.6)
    assert_drawn_from(out.lengths, [0, 0, 0, 0.4, 0.6])
