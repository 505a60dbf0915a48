"""What the plug-in can't do stops SGLang at start-up, by name."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from forerun.integrations.sglang import internals, register
from tests.hosts.demo import CONFIGS
from tests.hosts.serving import flags_of
from tests.hosts.sglang_server import SETTINGS, model_folder, running_sglang, speculating

pytestmark = pytest.mark.demo_model
NGRAM = CONFIGS["ngram"]


@pytest.fixture
def resolve(monkeypatch, tmp_path):
    """All that `sglang serve` does with its arguments before it loads the model."""
    load_plugins()

    def resolve(config, **settings):
        for name, value in speculating(config, tmp_path).items() if config else ():
            monkeypatch.setenv(name, value)
        settings |= {"model_path": model_folder(), "speculative_algorithm": "FORERUN"}
        prepare_server_args(flags_of(SETTINGS | settings)).resolve_once()

    return resolve


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (None, "FORERUN_CONFIG"),
        (NGRAM | {"max_draft_length": 3}, "max_draft_length"),
        ({"decoding_type": "MTP"}, "no MTP layer"),
        (CONFIGS["dspark"] | {"max_draft_len": 9}, "block predicts"),
        ({"decoding_type": "Gemma4Assistant"}, "Gemma 4"),
        (CONFIGS["custom"], "--disable-radix-cache"),
    ],
)
def test_a_config_is_refused_before_the_model_loads(resolve, config, name):
    with pytest.raises(ValueError, match=name):
        resolve(config)


@pytest.mark.parametrize(
    "settings",
    [
        {"disable_overlap_schedule": None},
        {"pp_size": 2},
        {"enable_mixed_chunk": True},
        {"enable_hierarchical_cache": True},
        {"enable_return_hidden_states": True},
        {"speculative_num_draft_tokens": 9},
        {"speculative_accept_threshold_acc": 0.5},
    ],
    ids=str,
)
def test_a_setting_of_sglangs_is_refused(resolve, settings):
    [name] = settings
    with pytest.raises(ValueError, match=f"Forerun.*--{name.replace('_', '-')}"):
        resolve(NGRAM, **settings)


def test_graphs_are_refused(resolve):
    # SGLang turns them off by itself for torch_native.
    with pytest.raises(ValueError, match=r"Forerun.*--disable-decode-cuda-graph"):
        resolve(NGRAM, attention_backend="triton", disable_decode_cuda_graph=None)


def test_a_state_that_the_model_does_not_give_stops_the_start(tmp_path, monkeypatch):
    (tmp_path / "last_layer.py").write_text(
        """
from dataclasses import replace
from examples.custom_worker import SuccessorConfig, SuccessorWorker, register_worker

class LastLayerConfig(SuccessorConfig): ...

@register_worker(LastLayerConfig)
class LastLayerWorker(SuccessorWorker):
    def needs(self, drafter):
        return replace(super().needs(drafter), feature_layers=(3, 29), prefix_lookahead=0)
"""
    )
    config, variables = {"decoding_type": "LastLayerConfig"}, {"FORERUN_IMPORTS": "last_layer"}
    monkeypatch.syspath_prepend(tmp_path)
    with (
        pytest.raises(AssertionError, match=r"doesn't give the states after layers \[3, 29\]"),
        running_sglang(config, variables),
    ):
        pass


def test_a_name_that_has_moved_stops_the_start(resolve, monkeypatch):
    module, _ = internals.NAMES["VerifyStep"]
    monkeypatch.setitem(internals.NAMES, "VerifyStep", (module, "_renamed"))
    with pytest.raises(internals.UnsupportedSglang, match=r"tested on SGLang.*_renamed"):
        resolve(NGRAM)


def test_an_sglang_without_the_registry_still_serves_others(monkeypatch):
    monkeypatch.setitem(internals.NAMES, "SpeculativeAlgorithm", ("sglang.gone", ""))
    with pytest.warns(UserWarning, match="tested on SGLang"):
        register()


def test_this_is_the_version_that_the_plug_in_names():
    assert version("sglang") == internals.TESTED_VERSION


def test_importing_forerun_imports_no_engine():
    code = "import sys, forerun.integrations.sglang\n"
    code += "assert not {'sglang', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
