import gc
import weakref

import pytest
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

import forerun
from forerun.integrations import hf
from tests.models import CONFIGS, random_prompts, tiny_model

NGRAM = CONFIGS["ngram"]


def padded_batch():
    prompts = random_prompts([7, 3, 5])
    ids = torch.tensor([[0] * (7 - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (7 - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    return {"input_ids": ids, "attention_mask": mask, "pad_token_id": 0, "max_new_tokens": 24}


def speculate(model, **options):
    return model.generate(**options, custom_generate=forerun.hf_generate(NGRAM))


class Collector:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": list(range(20, 27))},
        {"eos_token_id": list(range(20, 40)), "min_new_tokens": 6},
        {"eos_token_id": list(range(20, 40)), "min_length": 11},
        {"suppress_tokens": list(range(20))},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"stopping_criteria": StoppingCriteriaList([lambda ids, scores, **_: ids[:, -1] % 5 == 0])},
    ],
)
def test_it_returns_and_streams_what_generate_does(options):
    model, ours, theirs = tiny_model(dtype=torch.float32), Collector(), Collector()
    expected = model.generate(**padded_batch(), **options, streamer=theirs)
    assert torch.equal(speculate(model, **padded_batch(), **options, streamer=ours), expected)
    assert ours.events == theirs.events


def test_penalties_and_dictionary_output():
    model = tiny_model()
    options = {"inputs": torch.tensor(random_prompts([6])), "max_new_tokens": 30}
    options |= {"repetition_penalty": 1.5, "return_dict_in_generate": True}
    assert torch.equal(speculate(model, **options).sequences, model.generate(**options).sequences)


def test_sampling_follows_torchs_seed():
    model, outputs = tiny_model(), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(speculate(model, **padded_batch(), do_sample=True, top_p=0.9).tolist())
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"bad_words_ids": [[1, 2]]},
        {"no_repeat_ngram_size": 2},
        {"output_scores": True, "return_dict_in_generate": True},
        {"typical_p": 0.5, "do_sample": True},
        {"logits_processor": LogitsProcessorList([lambda ids, scores: -scores])},
        {"position_ids": torch.zeros(3, 7, dtype=torch.long)},
    ],
)
def test_other_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        speculate(tiny_model(), **padded_batch(), **options)


def test_it_sets_up_once_until_the_weights_change_and_leaves_the_model_alone():
    model = tiny_model(dtype=torch.float32, intermediate_size=1024)
    before = repr(model), set(vars(model)), model.config.to_dict()
    speculate(model, **padded_batch())
    engine = weakref.ref(hf._SETUPS[model].llm)
    speculate(model, **padded_batch())
    assert hf._SETUPS[model].llm is engine()
    assert (repr(model), set(vars(model)), model.config.to_dict()) == before

    model.model.layers[0].mlp.down_proj.weight.data *= -3
    assert torch.equal(speculate(model, **padded_batch()), model.generate(**padded_batch()))
    engine = weakref.ref(hf._SETUPS[model].llm)
    del model
    gc.collect()
    assert engine() is None
