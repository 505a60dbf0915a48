"""Our workers pass the conformance kit, and broken ones fail it with the fault's name."""

from dataclasses import replace

import pytest
import torch

from forerun import DSparkDecodingConfig, MTPDecodingConfig, SpecWorkerBase, get_spec_worker
from forerun.config import DecodingConfig
from forerun.host import Drafts
from forerun.testing import (
    ToyHost,
    check_distribution,
    check_failures,
    check_graph_replay,
    check_no_read_back,
    check_same_tokens,
    check_slot_isolation,
    check_undeclared_fields,
    check_worker,
)
from forerun.workers import accept, commit
from tests.models import CONFIGS

REJECTION, BLOCK = {"use_rejection_sampling": True}, {"use_block_verification": True}


def toy_worker(name, **options):
    config = CONFIGS[name].model_copy(update=options)
    if isinstance(config, MTPDecodingConfig):
        layers = 2 if name == "vanilla" else 1
        return get_spec_worker(config.resolve(layers)), lambda model: model.mtp_drafter(layers)
    if isinstance(config, DSparkDecodingConfig):
        return get_spec_worker(config.resolve(4)), lambda model: model.dspark_drafter(4)
    return get_spec_worker(config), lambda model: None


@pytest.mark.parametrize(
    ("name", "options"),
    [("eagle", REJECTION), ("vanilla", {}), ("tree", {}), ("dspark", BLOCK), ("ngram", {})],
)
def test_our_workers_conform(name, options, native_device):
    check_worker(*toy_worker(name, **options), device=native_device)


@pytest.mark.parametrize(
    ("name", "options"),
    [("vanilla", BLOCK), ("tree", REJECTION), ("dspark", REJECTION), ("dspark_tree", {})],
)
def test_other_methods_keep_the_distribution_and_replay(name, options, native_device):
    host = ToyHost(native_device)
    worker, make_draft_model = toy_worker(name, **options)
    draft_model = make_draft_model(host.model)
    check_distribution(host.subject(worker, draft_model))
    check_graph_replay(host, worker, draft_model)


class Faulty(SpecWorkerBase):
    """Drafts the newest token again, and then has one fault."""

    def __init__(self, fault=None, **options):
        super().__init__(DecodingConfig(max_draft_len=2, **options))
        self.fault = fault

    def _forward_impl(self, input_ids, position_ids, hidden, logits, metadata, step, draft_model):
        if self.fault == "accepts everything":
            step = replace(step, forced_acceptance=2)
        accepted = accept(self.config, logits, step)
        tokens, drawn_from = accepted.newest[:, None].expand(-1, 2), None
        tally = step.requests.buffer("tally", (), torch.long)
        match self.fault:
            case "claims to have sampled":
                drawn_from = logits.new_zeros(*tokens.shape, logits.shape[1])
            case "sets an undeclared field":
                metadata.caches = metadata.caches[:]
            case "writes early":
                tally[step.slots] += 1
                tokens = (tokens + tally[step.slots, None]) % logits.shape[1]
            case "writes to slot 0":
                tally[0] += 1
            case "mixes requests":
                tokens = tokens.roll(1, 0)
            case "reads back":
                tokens = tokens.clamp(max=int(tokens.max()))
            case "bakes in a position":
                tokens = (tokens + step.work[0].start) % logits.shape[1]
        return commit(accepted, Drafts.chain(tokens, logits=drawn_from), metadata, step)


def test_the_faulty_worker_conforms_without_a_fault():
    check_worker(Faulty())


@pytest.mark.parametrize(
    ("fault", "check", "message"),
    [
        ("accepts everything", check_same_tokens, "differ from plain decoding"),
        ("claims to have sampled", check_distribution, "distribution differs"),
        ("sets an undeclared field", check_undeclared_fields, "caches changed, but isn't in spec"),
        ("writes early", check_failures, "repeating a failed step"),
        ("writes to slot 0", check_slot_isolation, "`tally` of another slot"),
        ("mixes requests", check_slot_isolation, "beside other requests"),
        ("reads back", check_no_read_back, "host read-back"),
    ],
)
def test_a_broken_worker_fails_by_name(fault, check, message):
    with pytest.raises(AssertionError, match=message):
        check(ToyHost().subject(Faulty(fault, **REJECTION)))


def test_a_worker_that_bakes_in_a_host_value_fails_graph_replay():
    with pytest.raises(AssertionError, match="graph replay"):
        check_graph_replay(ToyHost(), Faulty("bakes in a position"))
