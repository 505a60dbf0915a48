"""Streamed text against each tokenizer's own decoding of all the tokens, and stop strings."""

import random
from dataclasses import asdict
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from forerun.engine import Generation
from forerun.engine.text import TextStream, Vocabulary
from tests.models import tiny_tokenizer

SAMPLE = "Hello,  world! It's naïve 😀🎉 日本語 .\n\n\ttab <s> x\ufffd y don't ."
PUBLISHED = {
    "demo": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "sentencepiece": "google-t5/t5-small",
    "wordpiece": "google-bert/bert-base-uncased",
}
KINDS = ["bytes", "byte_fallback", "python"]
KINDS += [pytest.param(kind, marks=pytest.mark.demo_model) for kind in PUBLISHED]


def byte_fallback_tokenizer():
    """Laid out as Llama 2's is."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁w", "▁▁"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "w"), ("▁", "▁")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@cache
def load(kind):
    ours = {"bytes": tiny_tokenizer, "byte_fallback": byte_fallback_tokenizer}
    if kind in PUBLISHED:
        tokenizer = AutoTokenizer.from_pretrained(PUBLISHED[kind])
    else:
        tokenizer = ours.get(kind, ByT5Tokenizer)()
    return tokenizer, Vocabulary(tokenizer)


def streamed(vocabulary, prompt, output, *options, min_tokens=0):
    stream, pieces = TextStream(vocabulary, prompt, *options), []
    for count, token in enumerate(output, 1):
        pieces.append(stream.push(token, count > min_tokens))
        if stream.stopped:
            break
    return pieces, stream.rest()


def check_stream(tokenizer, vocabulary, skip, rounds):
    def decode(tokens):
        return tokenizer.decode(
            tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False
        )

    rng, natural = random.Random(0), tokenizer.encode(SAMPLE)
    noise = natural + tokenizer.all_special_ids[:4] + rng.sample(range(len(tokenizer)), 40)
    cases = [(natural, cut) for cut in range(1, len(natural))]
    cases += [(rng.choices(noise, k=30), rng.randint(1, 20)) for _ in range(rounds)]
    cases += [(natural[:3] + tokenizer.all_special_ids[:1] * 20 + natural[3:], 23)]
    for tokens, cut in cases:
        pieces, rest = streamed(vocabulary, tokens[:cut], tokens[cut:], (), skip)
        prompt, text, whole = decode(tokens[:cut]), "".join(pieces) + rest, decode(tokens)
        if whole.startswith(prompt):
            assert prompt + text == whole, (tokens, cut)
        else:
            # The output completes or spoils the prompt's last bytes, which then count as its own.
            before = whole.removesuffix(text)
            assert before + text == whole, (tokens, cut)
            assert prompt.startswith(before), (tokens, cut)
            assert not prompt.startswith(whole[: len(before) + 1]), (tokens, cut)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_prompt_and_stream_make_the_decoding_of_all_the_tokens(kind, skip):
    check_stream(*load(kind), skip, rounds=30 if kind == "python" else 200)


def test_text_is_released_by_whole_characters():
    tokenizer, vocabulary = load("bytes")
    tokens = tokenizer.encode("a€😀") + tokenizer.encode("€")[:1]
    pieces, rest = streamed(vocabulary, tokenizer.encode("é"), tokens)
    assert (pieces, rest) == (["a", "", "", "€", "", "", "", "😀", ""], "\ufffd")


@pytest.mark.parametrize("kind", ["bytes", "python"])
def test_ids_that_only_pad_the_vocabulary_have_no_text(kind):
    tokenizer, vocabulary = load(kind)
    a, b = tokenizer.encode("ab", add_special_tokens=False)
    assert streamed(vocabulary, [a], [len(tokenizer) + 5, b]) == (["", "b"], "")


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("output", "stops", "text", "last"),
    [
        ("ab<end>cd", ["<end>"], "ab", "<end>"),
        ("ab\n<end>cd", ["\n<end>c"], "ab", "c"),
        ("abcd", ["abcd", "bc"], "a", "c"),
        ("a😀b", ["😀"], "a", "\ufffd"),
    ],
)
def test_a_stop_string_ends_the_text_at_its_last_token(output, stops, text, last, skip):
    tokenizer, vocabulary = load("bytes")
    tokens = tokenizer.encode(output)
    pieces, rest = streamed(vocabulary, tokens[:1], tokens, stops, skip)
    assert ("".join(pieces) + rest, tokenizer.decode(tokens[len(pieces) - 1])) == (text, last)


def test_a_skipped_token_stays_out_of_the_text_and_matches_only_whole():
    tokenizer, vocabulary = load("bytes")
    pieces, rest = streamed(vocabulary, [1], tokenizer.encode("a<end>b"), ["end", "<end>x"])
    assert "".join(pieces) + rest == "ab"


def test_a_stop_string_in_byte_tokens_counts_at_once_and_only_once():
    tokenizer, vocabulary = load("byte_fallback")
    prompt, *tokens = tokenizer.encode("a\nb\nc")
    assert streamed(vocabulary, [prompt], tokens, ["\n"]) == (["a", ""], "")
    pieces, _ = streamed(vocabulary, [prompt], tokens, ["\n"], min_tokens=2)
    assert pieces == ["a", "", "\nb", ""]


def test_a_results_text_is_a_field_like_the_others():
    result = Generation([1], text="a")
    result.text_pieces.append("b")
    assert result.text == asdict(result)["text"] == "ab"
