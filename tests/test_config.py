import warnings

import pytest
from pydantic import ValidationError

from forerun import (
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
    load_decoding_config,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("layers", "asked", "vanilla", "mode", "drafts", "warns"),
    [
        (1, None, False, "eagle", 1, False),
        (1, 4, False, "eagle", 4, False),
        (1, None, True, "vanilla", 1, False),
        (3, None, False, "vanilla", 3, False),
        (3, None, True, "vanilla", 3, False),
        (3, 2, False, "vanilla", 2, True),
        (3, 2, True, "vanilla", 2, True),
        (3, 3, False, "vanilla", 3, False),
        (3, 5, False, "vanilla", 3, True),
        (3, 5, True, "vanilla", 5, False),
        (1, 4, True, "vanilla", 4, False),
    ],
)
def test_resolution(layers, asked, vanilla, mode, drafts, warns):
    config = MTPDecodingConfig(max_draft_len=asked, use_mtp_vanilla=vanilla)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resolved = config.resolve(num_nextn_predict_layers=layers)
    assert (resolved.mode, resolved.max_draft_len, len(caught)) == (mode, drafts, warns)
    assert resolved.num_nextn_predict_layers == layers
    assert config.max_draft_len == asked
    assert type(resolved) is MTPDecodingConfig
    with pytest.raises(ValidationError, match="frozen"):
        resolved.max_draft_len = 9


def test_a_checkpoint_without_mtp_layers_says_what_to_do():
    with pytest.raises(ValueError, match=r"no MTP layer.*forerun distill"):
        MTPDecodingConfig().resolve(0)


@pytest.mark.parametrize(("asked", "drafts"), [(None, 3), (2, 2)])
def test_the_deprecated_layer_count_is_only_ever_a_draft_length(asked, drafts):
    with pytest.warns(FutureWarning, match="max_draft_len") as caught:
        config = MTPDecodingConfig(num_nextn_predict_layers=3, max_draft_len=asked)
    assert caught[0].filename == __file__
    resolved = config.resolve(1)
    assert (resolved.max_draft_len, resolved.num_nextn_predict_layers) == (drafts, 1)
    assert MTPDecodingConfig(**config.model_dump()) == config


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (6, 4, 15)),
        ({"max_total_draft_tokens": 3}, (3, 4, 3)),
        ({"max_draft_len": 1}, (1, 4, 4)),
        ({"max_draft_len": 20}, (20, 4, 20)),
        ({"dynamic_tree_max_topK": 1}, (6, 1, 6)),
    ],
)
def test_a_tree_fills_in_its_depth_width_and_size(options, shape):
    tree = MTPDecodingConfig(use_dynamic_tree=True, **options).resolve(3)
    assert tree.mode == "dynamic_tree"
    assert (tree.max_draft_len, tree.dynamic_tree_max_topK, tree.max_total_draft_tokens) == shape


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_draft_length": 3}, "max_draft_length"),
        ({"max_draft_len": 0}, "max_draft_len"),
        ({"decoding_type": "Eagle3"}, "decoding_type"),
        ({"use_dynamic_tree": True, "use_mtp_vanilla": True}, "use_mtp_vanilla"),
        ({"use_dynamic_tree": True, "use_block_verification": True}, "for chains"),
        ({"use_dynamic_tree": True, "max_draft_len": 5, "max_total_draft_tokens": 4}, "from 5"),
        ({"use_relaxed_acceptance_for_thinking": True, "use_block_verification": True}, "excludes"),
        ({"dynamic_tree_max_topK": 4}, "needs use_dynamic_tree"),
        ({"max_draft_len": 3, "max_total_draft_tokens": 9}, "needs use_dynamic_tree"),
        ({"max_draft_len": 2, "draft_len_schedule": {4: 3}}, "above max_draft_len"),
        ({"draft_len_schedule": {4: 1}, "max_concurrency": 4}, "not both"),
    ],
)
def test_bad_options_are_refused_by_name(options, cause):
    with pytest.raises(ValidationError, match=cause):
        MTPDecodingConfig(**options)


def test_block_verification_implies_rejection_sampling():
    assert MTPDecodingConfig().method == "match"
    assert MTPDecodingConfig(use_rejection_sampling=True).method == "rejection"
    assert MTPDecodingConfig(use_block_verification=True).resolve(1).method == "block"


def test_dspark_cuts_a_block_but_never_stretches_it():
    assert DSparkDecodingConfig().resolve(5).max_draft_len == 5
    assert DSparkDecodingConfig(max_draft_len=3).resolve(5).max_draft_len == 3
    with pytest.raises(ValueError, match=r"max_draft_len=7.*predicts 5"):
        DSparkDecodingConfig(max_draft_len=7).resolve(5)


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
@pytest.mark.parametrize(
    "config",
    [
        MTPDecodingConfig(),
        MTPDecodingConfig(
            speculative_model="héad", max_draft_len=4, draft_len_schedule={4: 4, 8: 0}
        ),
        DSparkDecodingConfig(use_dynamic_tree=True, relaxed_delta=1e-7),
        NGramDecodingConfig(max_concurrency=4),
    ],
)
def test_a_dump_loads_back_equal(config, name, tmp_path):
    config.to_file(tmp_path / name)
    assert (
        load_decoding_config(tmp_path / name) == type(config).from_file(tmp_path / name) == config
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yml",
            "\r\nspeculative_config:\r\n  decoding_type: MTP\r\n\r\n  speculative_model_dir: x",
        ),
        ("a.json", '{"decoding_type": "MTP",\r\n\t"speculative_model": "x"}\r\n\r\n'),
    ],
)
def test_files_load_as_people_save_them(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_decoding_config(tmp_path / name) == MTPDecodingConfig(speculative_model="x")


@pytest.mark.parametrize(
    ("text", "cause"), [("", "no mapping"), ("max_draft_len: 3", "decoding_type")]
)
def test_a_bad_file_names_the_cause(text, cause, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_decoding_config(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_p": 0},
        {"min_p": float("nan")},
        {"stop": ""},
        {"best_of": 2},
    ],
)
def test_bad_sampling_options_are_refused_by_name(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        SamplingParams(**options)
