"""Trees that stop growing when a level doesn't pay, beside those that a GPU grows."""

import pytest

from forerun import LLM, SamplingParams
from forerun.host import Prices
from tests.models import acceptance_levels, random_prompts, tiny_llm, tiny_model, token_ids
from tests.references import paths_of, record_drafts

GREEDY = SamplingParams(temperature=0, max_tokens=24)
PROMPTS = random_prompts([9, 3, 14])
NO_NGRAMS = {"use_ngram_grafts": False}

pytestmark = pytest.mark.parametrize("worker", ["tree", "dspark_tree"])


def priced(worker, prices, model=None, config=()):
    llm = tiny_llm(worker, model, config=config, max_batch_size=3, prefill_chunk_size=8)
    llm.core.speculator.draft_scheduler.prices = lambda batch: prices
    return llm


def test_at_no_price_the_tree_is_the_usual_one(worker):
    trees = []
    for prices in (None, Prices(-1, 0)):
        records = record_drafts(llm := priced(worker, prices, config=NO_NGRAMS))
        llm.generate(PROMPTS, GREEDY)
        # A priced tree ends at `max_tokens`.
        early = [record for record in records if len(record[0]) < 20]
        trees.append(
            [
                (paths_of(one.tokens[i].tolist(), one.parents[i].tolist()), one.survival[i])
                for _, i, one in early
            ]
        )
    assert len(trees[0]) > 10
    for (usual, chances), (paths, own_chances) in zip(*trees, strict=True):
        assert paths == usual
        assert own_chances.tolist() == pytest.approx(chances.tolist(), abs=1e-5)


def test_output_is_that_of_plain_decoding(worker):
    params = [GREEDY, SamplingParams(seed=1, max_tokens=24), SamplingParams(seed=2, top_p=0.8)]
    results = priced(worker, Prices(0.1, 0.02)).generate(PROMPTS, params)
    assert token_ids(results) == token_ids(tiny_llm().generate(PROMPTS, params))
    assert acceptance_levels(results) == {"zero", "partial", "full"}


def test_a_dear_level_is_left_to_ngrams(worker, no_grad):
    model = tiny_model()
    for layer in model.model.layers:  # the next token follows from the last, so the text cycles
        layer.self_attn.o_proj.weight.zero_()
    [cycling] = LLM(model).generate([[3]], GREEDY.model_copy(update={"max_tokens": 60}))
    alone, with_ngrams = (
        priced(worker, Prices(1, 0.05), model, config).generate([cycling.token_ids], GREEDY)[0]
        for config in (NO_NGRAMS, {})
    )
    assert alone.stats.tokens_per_step <= 2
    assert with_ngrams.stats.tokens_per_step > 3.5


def test_the_scheduler_sets_prices(worker):
    llm = tiny_llm(worker, config={"adaptive_draft_len": True}, max_batch_size=1)
    llm.core.speculator.adapt(
        lambda: lambda batch, drafts, depth: 100 + 3 * (drafts > 0) + 4 * drafts + 5 * depth
    )
    sizes = set()
    with llm.watch(lambda update: sizes.add(len(update.next_drafts))):
        llm.generate(PROMPTS[:1], GREEDY)
    prices = llm.core.speculator.draft_scheduler.prices(1)
    assert prices.level > 0
    assert prices.draft / prices.level == pytest.approx(4 / 5)
    assert len(sizes) > 2
