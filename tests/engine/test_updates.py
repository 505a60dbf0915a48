import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.models import packing
from forerun.models.fusion import speed_up
from tests.models import (
    CONFIGS,
    mtp_drafter,
    random_prompts,
    randomise,
    tiny_model,
    token_ids,
)
from tests.references import record_drafts

PROMPTS = random_prompts([40, 5])
GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture
def make_llm(monkeypatch):
    """Engines with every kind of derived weight: packed layers, and a copy of the head's rows."""
    monkeypatch.setattr(packing, "MIN_PACKED_WEIGHTS", 1)

    def make(seed):
        model = tiny_model(dtype=torch.float32, seed=seed)
        target = Target(model)
        drafter = randomise(mtp_drafter(target, token_ids=torch.arange(3, 40)), seed)
        speed_up(drafter)
        return model, LLM(target, CONFIGS["eagle"], draft_model=drafter)

    return make


def outcome(llm):
    records = record_drafts(llm)
    return token_ids(llm.generate(PROMPTS, GREEDY)), [d.tokens[i].tolist() for _, i, d in records]


@pytest.mark.parametrize("in_place", [False, True])
def test_new_weights_give_what_a_new_engine_gives(in_place, make_llm):
    (model, llm), (new_model, fresh) = make_llm(0), make_llm(5)
    before, addresses = outcome(llm), [w.data_ptr() for w in llm.target.model.parameters()]
    if in_place:
        model.load_state_dict(new_model.state_dict())
    llm.update_weights(None if in_place else new_model.state_dict(), fresh.draft_model.state_dict())
    assert outcome(llm) == outcome(fresh) != before
    assert [weight.data_ptr() for weight in llm.target.model.parameters()] == addresses


def test_a_bad_update_changes_nothing(make_llm):
    model, llm = make_llm(0)
    weights = {name: tensor * 0 for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"layers\.0\.eh_proj\.weight has shape \[1\]"):
        llm.update_weights(weights, {"layers.0.eh_proj.weight": torch.zeros(1)})
    with pytest.raises(ValueError, match="typo is unexpected"):
        llm.update_weights(weights | {"typo": torch.zeros(1)})
    assert outcome(llm) == outcome(make_llm(0)[1])
