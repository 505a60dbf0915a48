import pytest
import torch

from forerun import (
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
    Speculator,
)
from forerun.host import Phase
from forerun.testing import no_read_back
from forerun.testing.probes import capture_on_cpu
from forerun.testing.toy_model import DEPTH, VOCAB_SIZE, WIDTH, ToyAttention, ToyModel
from tests.models import random_prompts, tiny_llm, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")

GREEDY = SamplingParams(temperature=0)
PROMPTS = random_prompts([3, 11, 6], vocab=VOCAB_SIZE)
CONFIGS = {
    "plain": None,
    "public": NGramDecodingConfig(max_draft_len=3, use_dynamic_tree=True, is_public_pool=True),
    "eagle": MTPDecodingConfig(max_draft_len=3),
    "vanilla": MTPDecodingConfig(max_draft_len=3, use_mtp_vanilla=True),
    "tree": MTPDecodingConfig(max_draft_len=3, use_dynamic_tree=True),
    "dspark": DSparkDecodingConfig(max_draft_len=3),
    "dspark_tree": DSparkDecodingConfig(max_draft_len=3, use_dynamic_tree=True),
}


class Host:
    def __init__(self, name, prompts=PROMPTS):
        self.model = model = ToyModel("cpu")
        drafter = model.dspark_drafter() if "dspark" in name else model.mtp_drafter()
        self.speculator = Speculator(CONFIGS[name], drafter, 3, 64, VOCAB_SIZE, "cpu")
        size = (DEPTH + self.speculator.needs.draft_caches, 4, 96, 2 * WIDTH)
        self.caches = torch.full(size, torch.nan, dtype=torch.float64)
        for name, prompt in zip("abc", prompts, strict=False):
            self.speculator.add(name, prompt, GREEDY)

    def run(self, step, sampler=None):
        attention = ToyAttention(self.caches, step.layout)
        states = self.model(step.input_ids, step.position_ids, attention)
        hidden = torch.cat([states[one] for one in self.speculator.needs.feature_layers], dim=1)
        logits = self.model.head(states["final"][step.logit_rows])
        if sampler is None:
            return self.speculator.run(step, hidden, logits, attention)
        accepted = sampler(step, logits)
        with no_read_back():
            return self.speculator.run(step, hidden, None, attention, accepted=accepted)

    def step(self, scheduled="abc", sampler=None):
        step = self.speculator.prepare(scheduled)
        return self.speculator.record(step, self.run(step, sampler))


def greedy_sampler(step, logits):
    emitted = []
    for first, tokens, parents in zip(
        step.logit_offsets, step.drafts.tokens.tolist(), step.drafts.parents.tolist(), strict=False
    ):
        rows = {edge: row for row, edge in enumerate(zip(parents, tokens, strict=True), 1)}
        row, own = 0, []
        while row is not None:
            own.append(int(logits[first + row].argmax()))
            row = rows.get((row, own[-1]))
        emitted.append(torch.tensor(own))
    lengths = torch.tensor([len(own) for own in emitted])
    return torch.nn.utils.rnn.pad_sequence(emitted, batch_first=True), lengths


# N-grams recycle the logits, so they draft differently without them.
@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "public"])
def test_a_hosts_own_sampler_gives_the_same_steps_as_ours(name):
    ours, theirs, lengths = Host(name), Host(name), set()
    for scheduled in [dict.fromkeys("abc", 5)] * 3 + ["abc"] * 8:
        updates = ours.step(scheduled)
        assert theirs.step(scheduled, greedy_sampler) == updates
        lengths |= {len(one.new_tokens) for one in updates if one.phase == Phase.DECODE}
    assert len(lengths) == 1 if name == "plain" else (min(lengths), len(lengths) > 2) == (1, True)


@pytest.mark.parametrize("name", ["eagle", "tree"])
@pytest.mark.parametrize("length", [0, 2, 40])
def test_a_verdict_that_leaves_the_drafts_fails_that_request_alone(name, length):
    def sampler(step, logits):
        tokens, lengths = greedy_sampler(step, logits)
        children = step.drafts.tokens[1][step.drafts.parents[1] == 0].tolist()
        tokens = torch.nn.functional.pad(tokens, (0, 1))
        tokens[1, 0], lengths[1] = min(set(range(VOCAB_SIZE)) - set(children)), length
        return tokens, lengths

    host = Host(name)
    host.step()
    assert [update.error for update in host.step(sampler=sampler)] == [False, True, False]


def test_a_limit_on_rows_cuts_chunks_and_drafts():
    host = Host("eagle")
    first = host.step({"a": None, "b": 4})
    assert [(one.phase, len(one.new_tokens)) for one in first] == [
        (Phase.LAST_CHUNK, 1),
        (Phase.CHUNK, 0),
    ]
    second = host.step({"b": None, "a": 2})
    assert [(one.request_id, one.start, len(one.drafts)) for one in second] == [
        ("b", 4, 0),
        ("a", 3, 1),
    ]


def test_a_step_in_flight_gives_nothing_to_the_slots_next_request():
    host = Host("eagle")
    step = host.speculator.prepare("abc")
    output = host.run(step)
    host.speculator.remove("b")
    assert host.speculator.add("d", PROMPTS[0], GREEDY) == 1
    assert [one.request_id for one in host.speculator.record(step, output)] == ["a", "c"]
    assert host.speculator.requests["d"].cached == 0


def test_misuse_is_named():
    host = Host("eagle")
    with pytest.raises(ValueError, match="'a' has been added"):
        host.speculator.add("a", [1], GREEDY)
    with pytest.raises(ValueError, match="max_batch_size=3"):
        host.speculator.add("d", [1], GREEDY)
    host.speculator.remove("a")
    with pytest.raises(ValueError, match="2 of 2 tokens"):
        host.speculator.add("d", [1, 2], GREEDY, cached=2)
    with pytest.raises(ValueError, match="logits"):
        host.speculator.run(host.speculator.prepare("b"), None, None, None)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_watcher_sees_every_step_with_the_targets_own_states(graphs):
    llm, updates = tiny_llm("tree", prefill_chunk_size=8), []
    if graphs:
        llm.core.runner.use_graphs(capture_on_cpu)
    params = SamplingParams(temperature=0, max_tokens=24)
    with llm.watch(updates.append, hidden_states=True):
        results = llm.generate(random_prompts([13, 4]), params)
    seen = len(updates)
    llm.generate([1], params)
    assert len(updates) == seen
    assert not graphs or len(llm.core.runner.graphs)
    for result in results:
        own = [update for update in updates if update.request_id is result]
        emitted = [token for update in own for token in update.new_tokens]
        assert emitted[:24] == result.token_ids
        states = torch.cat([update.hidden_states for update in own])
        assert own[-1].start == len(states) - len(own[-1].hidden_states)
        text = torch.tensor([result.prompt_token_ids + emitted[:-1]])
        expected = tiny_model().model(text).last_hidden_state[0]
        torch.testing.assert_close(states, expected, atol=1e-5, rtol=0)
