"""Each of `LLM`'s features, on the demo model and its own tokenizer."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from forerun import LLM, SamplingParams

pytestmark = pytest.mark.demo_model
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm():
    config = {"decoding_type": "NGram", "max_draft_len": 2, "adaptive_draft_len": False}
    return LLM("HuggingFaceTB/SmolLM2-135M-Instruct", config, dtype="float32", max_seq_len=256)


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12} | options)


def test_schemas(llm):
    pytest.importorskip("llguidance")
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
    city |= {"required": ["city"], "additionalProperties": False}
    boolean = {"type": "boolean"}
    params = [greedy(json_schema=boolean), greedy(json_schema=boolean, min_tokens=10)]
    results = llm.chat([QUESTION] * 3, [*params, greedy(json_schema=city, max_tokens=30)])
    assert {result.finish_reason for result in results} == {"stop"}
    first, second, third = (json.loads(result.text) for result in results)
    assert (type(first), second, third) == (bool, first, {"city": "Paris"})


def test_prompts_in_every_form(llm):
    tokenizer = llm.tokenizer
    templated = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert llm.encode_chat(parts) == templated["input_ids"]
    [result] = llm.generate(templated, greedy())
    assert (result.text, result.token_ids[-1]) == ("The capital of France is Paris.", 2)
    assert llm.generate(tokenizer("hi"), greedy(max_tokens=1))[0].prompt_token_ids == [6004]
    begun = [*QUESTION, {"role": "assistant", "content": "It is the city of"}]
    assert llm.chat(begun, greedy(max_tokens=1), continue_final_message=True)[0].text == " Paris"
    with pytest.raises(ValueError, match="no use of tools"):
        llm.chat(QUESTION, tools=[{"type": "function", "function": {"name": "search"}}])


def test_stops_special_tokens_and_bad_words(llm):
    params = [
        greedy(ignore_eos=True, stop="<|im_end|>"),
        greedy(ignore_eos=True, skip_special_tokens=False),
        greedy(bad_words=["Paris"]),
        greedy(bad_words=["of France"]),
    ]
    stopped, shown, no_word, no_phrase = llm.chat([QUESTION] * 4, params)
    assert (stopped.text, stopped.finish_reason) == ("The capital of France is Paris.", "stop")
    assert shown.text.startswith("The capital of France is Paris.<|im_end|>")
    assert no_word.text.startswith("The capital of France is")
    assert "Paris" not in no_word.text
    assert no_phrase.text.startswith("The capital of")
    assert "of France" not in no_phrase.text


def test_the_defaults_and_several_samples(llm):
    assert (llm.default_params, llm.eos_token_ids) == (SamplingParams(), (2,))
    results = llm.generate("Once upon a", SamplingParams(n=3, seed=0, max_tokens=5, temperature=2))
    assert len({result.text for result in results}) == 3


def test_the_tokenizers_end_token_and_the_generation_config_alone_end_a_turn(llm, monkeypatch):
    # As with Qwen3.5, no config names the token that ends a turn.
    monkeypatch.setattr(llm.target, "eos_token_ids", ())
    monkeypatch.setattr(llm.target.config, "eos_token_id", 0)
    monkeypatch.setattr(llm.target.model.generation_config, "top_k", 1)
    [result] = LLM(llm.target, tokenizer=llm.tokenizer, max_seq_len=64).chat(QUESTION)
    assert (result.text, result.finish_reason) == ("The capital of France is Paris.", "stop")


def test_watching_shows_the_drafts(llm):
    updates = []
    with llm.watch(updates.append):
        [result] = llm.generate("A B C D E F G. Again: A B C", greedy(max_tokens=4))
    assert llm.tokenizer.decode(updates[1].drafts) == " E F"
    assert updates[1].new_tokens == result.token_ids[1:]


def test_a_stream_in_each_thread(llm):
    prompts = ["One, two, three,", "日本の首都は", "😀 😀 😀", "def add(a, b):"]
    expected = llm.generate(prompts, greedy(max_tokens=6))

    def read(prompt):
        return "".join(update.text for update in llm.stream(prompt, greedy(max_tokens=6)))

    with ThreadPoolExecutor(len(prompts)) as threads:
        for prompt, text, result in zip(prompts, threads.map(read, prompts), expected, strict=True):
            tokens = result.prompt_token_ids + result.token_ids
            assert prompt + text == llm.tokenizer.decode(tokens, skip_special_tokens=True)
