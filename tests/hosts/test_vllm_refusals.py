"""What the plug-in can't do stops vLLM at start-up, by name."""

import subprocess
import sys

import pytest
import vllm
import vllm.v1.worker.cpu_worker  # patches the runner for a CPU, before anything imports that

from forerun.integrations.vllm import internals, register
from tests.hosts.engines import CONFIGS, SETTINGS, running_vllm, speculating

pytestmark = pytest.mark.demo_model
NGRAM = CONFIGS["ngram"]


@pytest.mark.parametrize(
    ("config", "options", "name"),
    [
        (NGRAM | {"use_dynamic_tree": True}, {}, "use_dynamic_tree"),
        (NGRAM | {"adaptive_draft_len": True}, {}, "adaptive_draft_len"),
        (NGRAM | {"use_rejection_sampling": True}, {}, "use_rejection_sampling"),
        (NGRAM | {"use_relaxed_acceptance_for_thinking": True}, {}, "use_relaxed_acceptance"),
        (NGRAM | {"max_draft_length": 3}, {}, "max_draft_length"),
        (NGRAM, {"verifer": "forerun"}, "verifer"),
        ({"decoding_type": "Gemma4Assistant"}, {}, "reads the target"),
        ({"decoding_type": "MTP"}, {}, "no MTP layer"),
        (CONFIGS["dspark"] | {"max_draft_len": 9}, {}, "block predicts"),
    ],
)
def test_a_config_is_refused_before_the_model_loads(config, options, name):
    with pytest.raises(ValueError, match=name):
        vllm.EngineArgs(**SETTINGS, **speculating(config, **options)).create_engine_config()


@pytest.mark.parametrize(
    ("worker", "verifier", "settings", "name"),
    [
        ("custom", "vllm", {}, "--no-enable-prefix-caching"),
        ("ngram", "vllm", {"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ("ngram", "forerun", {"use_fp64_gumbel": True}, "use_fp64_gumbel"),
    ],
)
def test_a_setting_of_vllms_is_refused(worker, verifier, settings, name):
    arguments = SETTINGS | speculating(CONFIGS[worker], verifier=verifier) | settings
    config = vllm.EngineArgs(**arguments).create_engine_config()
    # As a worker would, without the processes that some of these settings start.
    from forerun.integrations.vllm.speculator import ForerunSpeculator

    with pytest.raises(ValueError, match=name):
        ForerunSpeculator(config, "cpu")


def test_a_name_that_has_moved_stops_the_start(monkeypatch):
    module, _ = internals.NAMES["RejectionSampler"]
    monkeypatch.setitem(internals.NAMES, "RejectionSampler", (module, "_renamed"))
    with (
        pytest.raises(internals.UnsupportedVllm, match=r"tested on vLLM.*_renamed"),
        running_vllm(**speculating(NGRAM)),
    ):
        pass


def test_a_vllm_without_the_registry_still_serves_others(monkeypatch):
    monkeypatch.setitem(internals.NAMES, "register_speculative_method", ("vllm.gone", ""))
    with pytest.warns(UserWarning, match="tested on vLLM"):
        register()


def test_this_is_the_version_that_the_plug_in_names():
    assert vllm.__version__.partition("+")[0] == internals.TESTED_VERSION


def test_importing_forerun_imports_no_engine():
    code = "import sys, forerun.integrations.vllm\n"
    code += "assert not {'vllm', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
