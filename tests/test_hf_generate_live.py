"""`hf_generate` answers as `generate` would at that moment, whatever was done to model or call."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

import forerun
from forerun.integrations import hf
from forerun.models import packing
from tests.models import CONFIGS, random_prompts, tiny_model
from tests.test_hf_generate import Collector, padded_batch

DEMO = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOP = forerun.hf_generate(CONFIGS["ngram"], max_batch_size=8)
# Long enough for a prefix cache to be hit.
INPUTS = {"input_ids": torch.tensor(random_prompts([70])), "max_new_tokens": 10}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(packing, "MIN_PACKED_WEIGHTS", 1)
    return tiny_model(dtype=torch.float32)


def agreed(model, loop=LOOP, inputs=INPUTS, **options):
    """The tokens, which both ways must give."""
    ours = model.generate(**inputs, **options, custom_generate=loop).tolist()
    assert ours == model.generate(**inputs, **options).tolist()
    return ours


def with_adapters(model, **options):
    torch.manual_seed(0)
    config = functools.partial(peft.LoraConfig, init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config(task_type="CAUSAL_LM"))
    model.add_adapter("second", config(task_type="CAUSAL_LM"))
    return model.eval()


def test_it_follows_pefts_switches(model):
    base = agreed(model)
    model = with_adapters(model, target_modules="all-linear")
    first = agreed(model)
    model.set_adapter("second")
    second = agreed(model)
    with model.disable_adapter():
        assert agreed(model) == base
    assert agreed(model) == second != first != base
    model.merge_adapter()
    assert agreed(model) == second
    model.unmerge_adapter()
    with peft.helpers.rescale_adapter_scale(model, 0.3):
        assert agreed(model) != second
    assert agreed(model.merge_and_unload()) == second


def write_one_row(model):
    head = model.lm_head.weight.data
    head[7] = 9 * head[model.generate(INPUTS["input_ids"].to(head.device), max_new_tokens=1)[0, -1]]


def write_through_numpy(model):
    model.model.layers[0].self_attn.v_proj.weight.detach().numpy()[1:15] *= -5


def rebind(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data * -5


def scale_frequencies(model):
    model.model.rotary_emb.inv_freq.mul_(7)


def set_attribute(model):
    model.model.layers[0].post_attention_layernorm.variance_epsilon = 50.0


def drop_layer(model):
    model.config.num_hidden_layers = 1


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -5 * output)


def replace_module(model):
    model.model.layers[0].mlp = tiny_model(dtype=torch.float32, seed=3).model.layers[1].mlp


@pytest.mark.parametrize(
    "change",
    [
        *(write_one_row, write_through_numpy, rebind, scale_frequencies),
        *(set_attribute, drop_layer, add_hook, replace_module),
    ],
)
@pytest.mark.parametrize("options", [{}, {"prefix_caching": True}, {"dtype": "float64"}], ids=str)
def test_it_follows_any_change_to_the_model(change, options, model):
    loop = forerun.hf_generate(CONFIGS["ngram"], **options)
    before = agreed(model, loop)
    change(model)
    assert agreed(model, loop) != before


@pytest.mark.gpu
@pytest.mark.parametrize("change", [write_one_row, rebind, add_hook])
@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}], ids=str)
def test_it_follows_them_on_a_gpu(change, options):
    model = tiny_model(dtype=torch.float64 if options else torch.float32).to("cuda")
    loop = forerun.hf_generate(CONFIGS["ngram"], max_batch_size=1, **options)
    inputs = INPUTS | {"input_ids": INPUTS["input_ids"].to("cuda")}
    before = agreed(model, loop, inputs)
    change(model)
    assert agreed(model, loop, inputs) != before


def test_a_static_cache_is_no_change(model):
    agreed(model, cache_implementation="static")
    engine = hf._SETUPS[model].llm
    agreed(model, cache_implementation="static")
    assert hf._SETUPS[model].llm is engine


def test_a_hook_is_the_callers_own_object(model):
    class Steering:
        strength = 1

        def __call__(self, module, inputs, output):
            return output * self.strength

    plain, steering = agreed(model), Steering()
    with model.model.layers[0].mlp.register_forward_hook(steering):
        assert agreed(model) == plain
        engine, steering.strength = hf._SETUPS[model].llm, -5
        assert agreed(model) != plain
        assert hf._SETUPS[model].llm is engine
    assert agreed(model) == plain


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("is_loaded_in_it", [False, True])
def test_a_mode_of_the_callers_harms_no_call(mode, is_loaded_in_it, model):
    expected = model.generate(**INPUTS)
    with mode() if is_loaded_in_it else nullcontext():
        model = tiny_model(dtype=torch.float32)
    for context in (mode, nullcontext, mode):
        with context():
            assert torch.equal(model.generate(**INPUTS, custom_generate=LOOP), expected)


def decorated(loop, wraps, extra=()):
    def wrapper(model, input_ids, logits_processor, **others):
        return loop(model, input_ids, LogitsProcessorList([*logits_processor, *extra]), **others)

    return functools.wraps(loop)(wrapper) if wraps else wrapper


@pytest.mark.parametrize("wraps", [False, True])
def test_a_decorator_loses_nothing(wraps, model):
    loop, plain = decorated(LOOP, wraps), agreed(model)
    ban = [transformers.SuppressTokensLogitsProcessor(plain[0][-10:])]
    banned = agreed(model, loop, logits_processor=LogitsProcessorList(ban))
    assert model.generate(**INPUTS, custom_generate=decorated(LOOP, wraps, ban)).tolist() == banned
    assert banned != plain

    ours, theirs = Collector(), Collector()
    model.generate(**INPUTS, streamer=ours, custom_generate=loop)
    model.generate(**INPUTS, streamer=theirs)
    assert ours.events == theirs.events
    for name, value in {
        "logits_processor": LogitsProcessorList([lambda ids, scores: -scores]),
        "prefix_allowed_tokens_fn": lambda row, ids: [1],
        "assistant_model": model,
        "past_key_values": transformers.DynamicCache(),
    }.items():
        with pytest.raises(ValueError, match=f"doesn't support.*({name}|cache)"):
            model.generate(**INPUTS, **{name: value}, custom_generate=loop)


def test_a_loop_that_cant_see_generate_says_so(model):
    def elsewhere(*arguments, **keywords):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(LOOP, *arguments, **keywords).result()

    with pytest.raises(RuntimeError, match="on the same thread"):
        model.generate(**INPUTS, custom_generate=elsewhere)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guidance_scale": 0}, "guidance_scale"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id"),
        ({"attention_mask": torch.tensor([[1] * 69 + [0]])}, "padding on the right"),
        # It would come before the temperature.
        (
            {
                "logits_processor": [transformers.TopPLogitsWarper(0.5)],
                "do_sample": True,
                "temperature": 2.0,
            },
            "its place in the list",
        ),
        ({"logits_processor": [transformers.TopKLogitsWarper(2, -5.0)]}, "TopKLogitsWarper"),
    ],
)
def test_what_would_differ_is_refused(options, cause, model):
    with pytest.raises(ValueError, match=cause):
        model.generate(**INPUTS, **options, custom_generate=LOOP)


def test_the_callers_criteria_replace_the_usual_ones(model):
    ends = {"eos_token_id": list(range(20, 40))}
    for criterion in (transformers.MaxLengthCriteria(40), transformers.EosTokenCriteria(5)):
        agreed(model, inputs=padded_batch(), stopping_criteria=[criterion], **ends)
    assert len(agreed(model, stopping_criteria=[transformers.MaxLengthCriteria(90)])[0]) == 90
    agreed(model, guidance_scale=1.0, min_length=74, min_new_tokens=6, **ends)


def test_threads_get_their_own_tokens_from_one_engine(model, monkeypatch):
    prompts = [torch.tensor([prompt]) for prompt in random_prompts(range(3, 15))]
    expected = [model.generate(prompt, max_new_tokens=20).tolist() for prompt in prompts]
    made, make = [], hf._new_engine
    monkeypatch.setattr(hf, "_new_engine", lambda *given: made.append(1) or make(*given))

    def call(prompt):
        return model.generate(prompt, max_new_tokens=20, custom_generate=LOOP).tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call, prompts)) == expected
    assert made == [1]


@pytest.mark.demo_model
def test_the_demo_model_with_stop_strings_a_streamer_threads_and_adapters():
    tokenizer = AutoTokenizer.from_pretrained(DEMO)
    model = AutoModelForCausalLM.from_pretrained(DEMO, dtype=torch.float32)
    inputs = {**tokenizer("One, two, three,", return_tensors="pt"), "max_new_tokens": 6}
    (stopped,) = agreed(model, inputs=inputs, stop_strings="five", tokenizer=tokenizer)
    assert tokenizer.decode(stopped) == "One, two, three, four, five"
    config = transformers.GenerationConfig(stop_strings=["five"], max_new_tokens=6)
    options = {"generation_config": config, "tokenizer": tokenizer}
    ours = model.generate(inputs["input_ids"], **options, custom_generate=decorated(LOOP, True))
    assert ours.tolist() == [stopped]

    streamers = [transformers.TextIteratorStreamer(tokenizer, timeout=60) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for streamer in streamers:
            pool.submit(model.generate, **inputs, streamer=streamer, custom_generate=LOOP)
        assert {"".join(each) for each in streamers} == {"One, two, three, four, five, six,"}

    model = with_adapters(model, target_modules=["v_proj"], lora_alpha=64)
    first = agreed(model, inputs=inputs)
    model.set_adapter("second")
    assert agreed(model, inputs=inputs) != first
