"""JSON schemas: vocabulary sizes, `min_tokens`, the limits, and the cost of a tree's node."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from forerun import SamplingParams
from forerun.engine import schemas
from tests.models import tiny_llm, tiny_model, tiny_tokenizer, token_ids

grammar = pytest.importorskip("forerun.engine.grammar")
TOKENIZER = tiny_tokenizer()
BOOLEAN = {"type": "boolean"}
LINKS = {
    "bare": lambda inner: inner,
    "array": lambda inner: {"type": "array", "items": inner},
    "object": lambda inner: {"type": "object", "properties": {"a": inner}, "required": ["a"]},
    "map": lambda inner: {"type": "object", "additionalProperties": inner},
}


def text_llm(worker=None, vocab_size=288, tokenizer=TOKENIZER):
    return tiny_llm(worker, tiny_model(vocab_size=vocab_size), tokenizer=tokenizer)


def nested(depth, link, inner=BOOLEAN):
    for _ in range(depth):
        inner = LINKS[link](inner)
    return inner


def chain(length, link, depth=1):
    links = {str(i): nested(depth, link, {"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): BOOLEAN}}


@pytest.mark.parametrize("vocab_size", [257, 287, 288, 289, 320])
def test_any_size_of_vocabulary_takes_a_schema(vocab_size):
    params = SamplingParams(json_schema=json.dumps(BOOLEAN))
    [result] = text_llm("ngram", vocab_size).generate("a", params)
    assert (result.text in ("true", "false"), result.finish_reason) == (True, "stop")


def test_a_tokenizer_may_have_more_tokens_than_the_model():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<image{index}>" for index in range(40)])
    [result] = text_llm(None, 257, tokenizer).generate("a", SamplingParams(json_schema=BOOLEAN))
    assert result.text in ("true", "false")


@pytest.mark.parametrize("worker", [None, "ngram", "tree"])
def test_min_tokens_gives_way_only_to_a_grammar_that_is_complete(worker):
    llm, eager_to_end = text_llm(worker), {TOKENIZER.eos_token_id: 99, TOKENIZER.encode("1")[0]: 50}
    options = {"min_tokens": 9, "logit_bias": eager_to_end, "temperature": 0}
    params = [
        SamplingParams(json_schema=one, **options) for one in ({"const": 7}, {"type": "integer"})
    ]
    results = llm.generate(["11"] * 2, params)
    assert [(one.text, one.finish_reason) for one in results] == [("7", "stop"), ("1" * 9, "stop")]

    only_end = torch.tensor([0] * 8 + [1], dtype=torch.int32)
    [result] = llm.generate("a", SamplingParams(**options), token_mask=lambda path: only_end)
    assert (result.token_ids, result.finish_reason) == ([TOKENIZER.eos_token_id], "stop")


def test_bad_words_hold_inside_a_schema():
    params = SamplingParams(
        json_schema={"type": "string", "pattern": "^[ab]{9}$"}, bad_words=["aa"]
    )
    for result in text_llm("tree").generate(["a"] * 4, params):
        assert len(json.loads(result.text)) == 9
        assert "aa" not in result.text


def cyclic():
    schema = {"type": "array"}
    schema["items"] = schema
    return schema


def doubling():
    schema = BOOLEAN
    for _ in range(40):
        schema = {"anyOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: chain(3000, "bare"), r"3,001 different \$refs"),
        (lambda: chain(100, "map", depth=100), r"different \$refs"),
        (lambda: nested(30_000, "array"), "120 levels of nesting"),
        (cyclic, "120 levels of nesting"),
        (doubling, "100,000 values"),
        (lambda: {"required": [str(index) for index in range(30_000)]}, "5,000 property names"),
        (lambda: {"allOf": [{"pattern": str(index)} for index in range(300)]}, "allOf"),
        (lambda: {"const": "a" * 10**6}, "characters"),
        (lambda: {"enum": {1, 2}}, "isn't JSON"),
        (lambda: {"$ref": "#/nowhere"}, "can't be used"),
    ],
)
def test_a_schema_past_a_limit_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        text_llm().submit("a", SamplingParams(json_schema=make()))


@pytest.mark.parametrize(
    ("link", "depth", "levels"), [("bare", 1, 3), ("object", 1, 5), ("map", 50, 53)]
)
def test_the_longest_chain_within_the_limits_runs_in_a_thread(link, depth, levels):
    schema = chain((schemas.MAX_REFERENCE_DEPTH - 1) // levels, link, depth)
    params = SamplingParams(json_schema=schema, max_tokens=3)
    with ThreadPoolExecutor(1) as thread:
        [result] = thread.submit(text_llm().generate, "a", params).result()
    assert result.text[0] in "tf{"


def test_a_node_costs_the_grammar_one_token_however_long_the_output(monkeypatch):
    consumed, compile_schema = [], grammar._compile

    class Counting:
        def __init__(self, matcher):
            self.matcher = matcher

        def __getattr__(self, name):
            return getattr(self.matcher, name)

        def deep_copy(self):
            return Counting(self.matcher.deep_copy())

        def consume_tokens(self, tokens):
            consumed.append(len(tokens))
            self.matcher.consume_tokens(tokens)

    schema = {"type": "string", "minLength": 500}
    params = SamplingParams(json_schema=schema, seed=0, temperature=0.3, max_tokens=80)
    expected = token_ids(text_llm().generate("a", params))
    monkeypatch.setattr(grammar, "_compile", lambda *both: Counting(compile_schema(*both)))
    [result] = text_llm("tree").generate("a", params)
    assert [result.token_ids] == expected
    assert len(consumed) > 2 * result.stats.steps
    # Besides, each step's root takes in what the step before it accepted.
    assert sum(consumed) <= len(consumed) + result.stats.accepted
