"""Config files and mappings, as TensorRT-LLM's and vLLM's users write them."""

import pytest

from forerun.config import MTPDecodingConfig
from forerun.config.files import from_vllm, options_of, read_options

MTP_3 = {"decoding_type": "MTP", "max_draft_len": 3}


def doubling(line):
    """Forty lines, each of which names the one before twice."""
    lines = [f"a{n + 1}: &a{n + 1} " + line.replace("*", f"*a{n}") for n in range(40)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        "max_batch_size: 8\nkv_cache_config: {dtype: fp8}\ncuda_graph_config: null\n"
        "speculative_config:\n  decoding_type: MTP\n  max_draft_len: 3\n"
        "  allow_advanced_sampling: true\n  advanced_sampling_mode: full\n",
        "ctx: {speculative_config: &both {decoding_type: MTP, max_draft_len: 3}}\n"
        "gen: {speculative_config: *both}",
        "ctx: {speculative_config: null}\n"
        "gen: {speculative_config: {decoding_type: MTP, max_draft_len: 3}}",
        "model: org/target\nspeculative-config: {method: mtp, num_speculative_tokens: 3}",
        """speculative-config: '{"method": "qwen3_next_mtp", "num_speculative_tokens": 3}'""",
        '{"method": "mtp", "num_speculative_tokens": 3, "model": null, "moe_backend": "triton"}',
    ],
)
def test_the_options_are_found_among_a_servers_settings(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    assert options_of(tmp_path / "a.yaml") == MTP_3


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        ("yaml", doubling("[*, *]"), "100,000 values"),
        ("yaml", doubling("{<<: [*, *]}"), "100,000 values"),
        ("yaml", f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "aliases expand"),
        ("yaml", "a: &a [*a]", "32 deep"),
        ("yaml", "- " * 2000, "32 deep"),
        ("json", "[" * 100_000, "32 deep"),
        ("json", '{"a":' * 40 + "1" + "}" * 40, "32 deep"),
        ("json", " " * 300_000, "256 KiB"),
        ("json", "{", "not valid JSON"),
        ("yaml", "a: [", "not valid YAML"),
        ("yaml", "a: !!bool 3", "not valid YAML"),
        ("yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("yaml", "", "no mapping"),
        ("yaml", "speculative_config:\nmax_batch_size: 1", "no mapping"),
        ("yaml", "speculative_config: {a: 1}\nmax_draft_len: 3", "max_draft_len stands beside"),
        ("yaml", "a: {speculative_config: {x: 1}}\nb: {speculative_config: {x: 2}}", "differ"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(suffix, text, cause, tmp_path):
    (tmp_path / f"a.{suffix}").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)a.{suffix}: .*{cause}"):
        read_options(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"method": "eagle3", "model": "a"}, {"decoding_type": "Eagle3", "speculative_model": "a"}),
        ({"model": "a"}, {"decoding_type": "DraftTarget", "speculative_model": "a"}),
        ({"model": "[ngram]"}, {"decoding_type": "NGram"}),
        (
            {"method": "ngram", "prompt_lookup_max": 4, "prompt_lookup_min": 2},
            {"decoding_type": "NGram", "max_matching_ngram_size": 4},
        ),
        (
            {"method": "dflash", "draft_sample_method": "probabilistic"},
            {"decoding_type": "DFlash", "use_rejection_sampling": True},
        ),
        (
            {"method": "dspark", "rejection_sample_method": "block"},
            {"decoding_type": "DSpark", "use_block_verification": True},
        ),
        (
            {"method": "mtp", "num_speculative_tokens_per_batch_size": [[32, 64, 1], [1, 16, 5]]},
            {"decoding_type": "MTP", "draft_len_schedule": {31: 3, 2**31 - 1: 1}},
        ),
    ],
)
def test_vllms_options_get_our_names(theirs, ours):
    assert from_vllm(theirs | {"num_speculative_tokens": 3}) == ours | {"max_draft_len": 3}


def test_other_mappings_are_left_alone():
    for options in (MTP_3, {"max_draft_len": 2}, {"decoding_type": "Mine", "block_size": 2}):
        assert from_vllm(options) == options_of(options) == options


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"method": "medusa"}, "medusa"),
        ({"num_speculative_tokens": 2}, "method"),
        ({"method": "mtp", "rejection_sample_method": "synthetic"}, "rejection_sample_method"),
        ({"method": "mtp", "quantization": "fp8"}, "quantization"),
        ({"method": "mtp", "num_speculative_tokens_per_batch_size": []}, "per_batch_size"),
        ({"method": "mtp", "num_speculative_tokens": 1, "max_draft_len": 2}, "not both"),
        (MTP_3 | {"advanced_sampling_mode": "no_topk"}, "advanced_sampling_mode"),
        (MTP_3 | {"block_size": 5}, "block_size"),
        (MTP_3 | {"sa_config": {}}, "sa_config"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(options, name):
    with pytest.raises(ValueError, match=name):
        MTPDecodingConfig.model_validate(options_of(options))
