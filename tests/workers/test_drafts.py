"""A broken drafter only accepts less, so drafts are compared with naive references."""

import itertools
from dataclasses import replace

import pytest
import torch
from transformers import Qwen3Config

from forerun import SamplingParams
from forerun.checkpoints.target import Target
from forerun.host import DraftPlan, Phase
from forerun.workers.chain import MIN_SCORING_TEMPERATURE
from forerun.workers.tree import NGRAM_SIZE, NGRAM_WEIGHT
from tests.models import (
    GEOMETRY,
    VOCAB,
    acceptance_levels,
    dspark_drafter,
    mtp_drafter,
    random_prompts,
    tiny_llm,
    tiny_model,
    token_ids,
)
from tests.references import (
    MTPReference,
    build_tree,
    dspark_block,
    dspark_heads,
    longest_match,
    paths_of,
    record_drafts,
    target_features,
)

PROMPTS = random_prompts([1, 2, 21, 9], seed=1)
GREEDY = SamplingParams(temperature=0, max_tokens=14)
CROWDED = {"max_batch_size": 3, "prefill_chunk_size": 5}
# Drafts keep their logits only when they will be verified against them.
KEEP_LOGITS = {"use_rejection_sampling": True}

pytestmark = pytest.mark.usefixtures("no_grad")


def reference_logits(worker, model, drafter):
    if "dspark" not in worker:
        reference = MTPReference(model, drafter)
        return reference.vanilla_logits if worker == "vanilla" else reference.eagle_logits
    weights, embed = drafter.state_dict(), model.get_input_embeddings().weight

    def logits(sequence, path):
        features = target_features(model, sequence, drafter.feature_layers)
        states = dspark_block(weights, Qwen3Config(**GEOMETRY), features, sequence[-1], embed, 1, 4)
        return dspark_heads(weights, model.lm_head.weight, states, sequence[-1:] + path)[0]

    return logits


def check_chains(records, logits_after):
    assert records
    for sequence, index, drafts in records:
        tokens = drafts.tokens[index].tolist()
        for depth, token in enumerate(tokens):
            expected = logits_after(sequence, tokens[:depth])
            torch.testing.assert_close(drafts.logits[index, depth], expected, atol=1e-4, rtol=0)
            assert token == expected.argmax()


@pytest.mark.parametrize(
    ("worker", "family"),
    [
        *itertools.product(["eagle", "vanilla"], ["llama", "mistral", "gemma3_text"]),
        ("dspark", "qwen3"),
    ],
)
def test_chains_equal_those_computed_from_scratch(worker, family):
    model = tiny_model(family)
    llm = tiny_llm(worker, model, config=KEEP_LOGITS, **CROWDED)
    records = record_drafts(llm)
    results = llm.generate(PROMPTS, GREEDY.model_copy(update={"max_tokens": 30}))
    assert acceptance_levels(results) == {"zero", "partial", "full"}
    check_chains(records, reference_logits(worker, model, llm.draft_model))


@pytest.mark.parametrize("worker", ["eagle", "vanilla", "dspark"])
def test_drafts_are_right_after_steps_without_any(worker):
    model = tiny_model()
    llm = tiny_llm(worker, model, config=KEEP_LOGITS, max_batch_size=3, prefill_chunk_size=12)
    # Long enough off to fill the backlog; with shallow drafts and binding budgets between.
    plans = [(3, None)] * 3 + [(0, 0)] * 36 + [(1, 0), (3, 2), (0, 4), (0, 0), (2, 0), (3, 3)]
    plans = itertools.cycle(plans)
    llm.core.speculator.draft_scheduler.plan = lambda batch: DraftPlan(*next(plans))
    records, deferred = record_drafts(llm), []
    llm.worker.register_forward_pre_hook(lambda _, arguments: deferred.append(arguments[5].defers))
    params = [GREEDY.model_copy(update={"max_tokens": n}) for n in (55, 12, 55, 45)]
    assert token_ids(llm.generate(PROMPTS, params)) == token_ids(
        tiny_llm().generate(PROMPTS, params)
    )
    assert sum(deferred) > 32
    check_chains(records, reference_logits(worker, model, llm.draft_model))


@pytest.mark.parametrize("worker", ["eagle", "vanilla", "dspark"])
@pytest.mark.parametrize("shared", [32, 33, 34, 35])
def test_drafts_are_right_after_a_prefix_cache_hit(worker, shared):
    model = tiny_model()
    llm = tiny_llm(worker, model, config=KEEP_LOGITS, prefill_chunk_size=1 + shared % 2 * 63)
    first = random_prompts([40])[0]
    second = [*first[:shared], (first[shared] + 1) % VOCAB]
    params = SamplingParams(temperature=0, max_tokens=3)
    llm.generate(first, params)
    records = record_drafts(llm)
    hit, again = llm.generate([second, first], params)
    lookahead = {"dspark": 0, "eagle": 1, "vanilla": 3}[worker]
    assert hit.stats.cached_prompt_tokens == (32 if shared >= 32 + lookahead else 16)
    assert again.stats.cached_prompt_tokens == 32
    check_chains(records, reference_logits(worker, model, llm.draft_model))


def test_an_unfinished_chunk_feeds_the_drafter_the_next_prompt_token():
    llm, fed = tiny_llm("eagle", config={"max_draft_len": 1}, prefill_chunk_size=4), []
    llm.draft_model.register_forward_pre_hook(
        lambda _, arguments: fed.append(arguments[0].tolist())
    )
    [result] = llm.generate([1, 2, 3, 4, 5, 6], SamplingParams(temperature=0, max_tokens=1))
    assert fed == [[2, 3, 4, 5], [6, *result.token_ids]]


def children_by(logits_after, sequence, grafts, width=3):
    def children_of(path):
        chances = (logits_after(sequence, path) / MIN_SCORING_TEMPERATURE).softmax(0).tolist()
        ranked = dict(sorted(enumerate(chances), key=lambda child: -child[1])[:width])
        length, place = longest_match(sequence, (sequence + path)[-NGRAM_SIZE:])
        if grafts and length:
            share = NGRAM_WEIGHT[0] * length + NGRAM_WEIGHT[1]
            ranked = {token: chance * (1 - share) for token, chance in ranked.items()}
            ranked[sequence[place]] = ranked.get(sequence[place], 0) + share
        return dict(sorted(ranked.items(), key=lambda child: -child[1]))

    return children_of


@pytest.mark.parametrize(
    ("worker", "family", "grafts"),
    [("tree", "llama", True), ("tree", "mistral", False), ("dspark_tree", "llama", True)],
)
def test_trees_equal_a_plain_builders_and_nodes_equal_separate_passes(worker, family, grafts):
    model = tiny_model(family)
    options = {"draft_model": dspark_drafter(Target(model), "rnn")} if "dspark" in worker else {}
    llm = tiny_llm(worker, model, config={"use_ngram_grafts": grafts}, **CROWDED, **options)
    records, passes = record_drafts(llm), []

    def keep_logits(_, arguments):
        logits, step = arguments[3], arguments[5]
        for index, work in enumerate(step.work):
            if work.phase == Phase.DECODE:
                sequence = step.requests.tokens[work.slot, : work.start + 1].tolist()
                paths = paths_of(step.drafts.tokens[index].tolist(), step.drafts.parents[index])
                passes.extend(
                    zip(
                        [sequence + list(p) for p in [(), *paths]],
                        logits[step.logit_offsets[index] :],
                        strict=False,
                    )
                )

    llm.worker.register_forward_pre_hook(keep_logits)
    llm.generate(PROMPTS, GREEDY)

    logits_after = reference_logits(worker, model, llm.draft_model)
    assert len(records) > 15
    for sequence, index, drafts in records:
        expected = build_tree(children_by(logits_after, sequence, grafts), 3, 3, 8)
        paths = paths_of(drafts.tokens[index].tolist(), drafts.parents[index])
        assert paths == [path for path, _ in expected]
        assert drafts.survival[index].tolist() == pytest.approx([s for _, s in expected], abs=1e-4)
    for tokens, logits in passes:
        expected = model(torch.tensor([tokens])).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("allowed", [[0], [4, 7], [4, 7, 9, 30]])
def test_ties_go_to_the_shallower_and_then_the_earlier_node(allowed):
    llm = tiny_llm("tree", config={"use_ngram_grafts": False})
    row = torch.full((VOCAB,), -torch.inf).index_fill(0, torch.tensor(allowed), 0)
    vocabulary = replace(llm.draft_model.vocabulary, head=lambda h: row.expand(*h.shape[:-1], -1))
    llm.draft_model.vocabulary, records = vocabulary, record_drafts(llm)
    llm.generate(PROMPTS[3], SamplingParams(max_tokens=1))
    expected = build_tree(lambda path: dict.fromkeys(allowed, 1 / len(allowed)), 3, 3, 8)
    drafts = records[0][2]
    assert paths_of(drafts.tokens[0].tolist(), drafts.parents[0]) == [path for path, _ in expected]


@pytest.mark.parametrize(("chain", "tree"), [("eagle", "tree"), ("dspark", "dspark_tree")])
def test_a_greedy_tree_of_width_one_is_the_chain(chain, tree):
    narrow = {"dynamic_tree_max_topK": 1, "max_total_draft_tokens": 3, "use_ngram_grafts": False}
    drafted = []
    for llm in (tiny_llm(chain), tiny_llm(tree, config=narrow)):
        records = record_drafts(llm)
        llm.generate(PROMPTS, GREEDY)
        drafted.append([(tokens, drafts.tokens[i].tolist()) for tokens, i, drafts in records])
    assert drafted[0] == drafted[1]


def test_a_tree_drafts_each_node_once():
    llm, rows = tiny_llm("tree", config={"max_draft_len": 5}), []
    llm.draft_model.register_forward_pre_hook(lambda _, arguments: rows.append(len(arguments[0])))
    llm.generate(PROMPTS[3], SamplingParams(max_tokens=1))
    assert rows == [len(PROMPTS[3]), 3, 3, 3, 3]


def test_vanilla_modules_past_the_last_layer_share_its_memory():
    llm = tiny_llm("vanilla", config={"max_draft_len": 5})
    used = []
    for layer in llm.draft_model.layers:
        layer.register_forward_pre_hook(lambda layer, arguments: used.append((layer, arguments[4])))
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=1))
    assert used == [(llm.draft_model.layers[cache % 2], cache) for cache in range(5)]


@pytest.mark.parametrize("worker", ["eagle", "tree"])
def test_a_smaller_draft_vocabulary_drafts_target_ids(worker):
    model, subset = tiny_model(), torch.arange(1, VOCAB, 2)
    drafter = mtp_drafter(Target(model), token_ids=subset)
    llm = tiny_llm(worker, model, draft_model=drafter, config={"use_ngram_grafts": False})
    records = record_drafts(llm)
    llm.generate(PROMPTS, GREEDY)
    reference = MTPReference(model, drafter)
    for sequence, index, drafts in records:
        assert (
            drafts.tokens[index, 0] == subset[reference.eagle_logits(sequence, [])[subset].argmax()]
        )


def test_a_drafter_with_a_shorter_context_never_sees_a_later_position():
    llm, seen = tiny_llm("eagle", max_seq_len=32), []
    llm.draft_model.max_positions = 8
    llm.draft_model.layers[0].register_forward_pre_hook(lambda _, a: seen.append(int(a[2].max())))
    prompt = random_prompts([12])
    assert token_ids(llm.generate(prompt, GREEDY)) == token_ids(tiny_llm().generate(prompt, GREEDY))
    assert max(seen) == 7


@pytest.mark.parametrize("modules", [1, 3])
def test_vanilla_redoes_its_window_with_what_was_really_emitted(modules):
    model = tiny_model()
    drafter, fed = mtp_drafter(Target(model)), []
    config = {"max_draft_len": modules}
    llm = tiny_llm("vanilla", model, config=config, draft_model=drafter, forced_acceptance=modules)
    drafter.register_forward_pre_hook(lambda _, a: fed.append((a[0].tolist(), a[2].tolist())))
    [result] = llm.generate([5, 6, 7, 8, 9], GREEDY.model_copy(update={"max_tokens": modules + 2}))
    sequence = [5, 6, 7, 8, 9, *result.token_ids]
    # After full acceptance: the window, the old newest token, and every draft. None is skipped.
    positions = list(range(6 - modules, 6 + modules))
    assert fed[modules] == ([sequence[position + 1] for position in positions], positions)
