"""The forms of prompts and conversations."""

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from forerun import SamplingParams
from tests.models import tiny_llm, tiny_model, tiny_tokenizer

ONE = SamplingParams(max_tokens=1)
TEXTS = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
JOINING = "{% for m in messages %}{{ '[' + m.content + ']' }}{% endfor %}"
DROPPING = "{% for m in messages %}[{{ m.content if m.content is string }}]{% endfor %}"
PARTS = "{% for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}"
BOTH = (
    "{% for m in messages %}[{% if m.content is string %}{{ m.content }}{% else %}"
    "{{ m.content | map(attribute='text') | join('+') }}{% endif %}]{% endfor %}"
)
TOOLS = (
    "{{ tools[0].function.name if tools }}{{ '!' if loud }}{% for m in messages %}[{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}]"
    "{% endfor %}{{ '>' if add_generation_prompt }}"
)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "pad_token": "<pad>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    return tiny_llm(None, tiny_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


def prompts_of(llm, results):
    return [llm.tokenizer.decode(result.prompt_token_ids) for result in results]


def test_every_form_of_a_prompt_gives_its_tokens(llm):
    tokenizer, ids = llm.tokenizer, llm.tokenizer.encode("hi")
    forms = ["hi", "<s>hi", ids, tuple(ids), np.array(ids), list(np.array(ids)), torch.tensor(ids)]
    forms += [tokenizer("hi"), tokenizer("hi", return_tensors="pt"), torch.tensor([ids])]
    forms += [{"prompt_token_ids": ids}, {"prompt": "hi"}, list(torch.tensor(ids))]
    for form in forms:
        assert prompts_of(llm, llm.generate(form, ONE)) == ["<s>hi"]
        assert next(llm.stream(form, ONE)).generation.prompt_token_ids == ids
    assert prompts_of(llm, llm.generate(iter(forms), ONE)) == ["<s>hi"] * len(forms)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_batch_loses_its_padding(llm, side):
    batch = llm.tokenizer(["a", "bcd"], padding=True, padding_side=side, return_tensors="pt")
    assert prompts_of(llm, llm.generate(batch, ONE)) == ["<s>a", "<s>bcd"]
    with pytest.raises(ValueError, match="one prompt, not 2"):
        llm.submit(batch, ONE)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (b"hi", "not bytes"),
        (None, "not NoneType"),
        ({1, 2}, "not set"),
        (HELLO, "pass messages to chat"),
        ({"text": "hi"}, "one of the keys"),
        ({"input_ids": [1], "pixel_values": []}, "pixel_values"),
        ({"input_ids": [1], "attention_mask": [1, 1]}, "shape of input_ids"),
        (torch.ones(3), "list of token ids"),
        ("a\ud800", "valid Unicode"),
    ],
)
def test_what_is_no_prompt_is_refused(llm, prompt, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(prompt, ONE)


@pytest.mark.parametrize(
    ("template", "two_parts"),
    [(TEXTS, "a\nb"), (JOINING, "a\nb"), (DROPPING, "a\nb"), (PARTS, "ab"), (BOTH, "a+b")],
)
def test_texts_and_parts_reach_every_kind_of_template(llm, template, two_parts):
    parts = [{"type": "text", "text": text} for text in ("Hello", "a", "b")]
    messages = [*HELLO, *({"role": "user", "content": some} for some in (parts[:1], parts[1:]))]
    results = llm.chat(messages, ONE, chat_template=template)
    assert prompts_of(llm, results) == [f"[Hello][Hello][{two_parts}]"]


def test_chat_takes_tools_and_template_options(llm):
    def prompt(messages, **options):
        return prompts_of(llm, llm.chat(messages, ONE, chat_template=TOOLS, **options))[0]

    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        HELLO[0] | {"tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": {"y": 2}},
    ]
    assert prompt(messages, tools=[call], loud=True) == 'f![Hello][{"x": 1}][{"y": 2}]>'
    as_text = TOOLS.replace("arguments | tojson", "arguments + ''")
    assert llm.encode_chat(messages, chat_template=as_text) == llm.encode_chat(
        messages, chat_template=TOOLS
    )
    assert prompt(HELLO, chat_template_kwargs={"loud": True, "other": 1}) == "![Hello]>"
    assert prompt(HELLO, continue_final_message=True) == "[Hello"


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("Hello", {}, "list of"),
        ([[]], {}, "list of"),
        ([{"content": "a"}], {}, '"role"'),
        ([{"role": "user", "text": "a"}], {}, '"content"'),
        ([{"role": "user", "content": 3}], {}, "text or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "only text"),
        ([{"role": "user", "content": "\ud800"}], {}, "valid Unicode"),
        (HELLO, {"sampling_params": ONE}, "no option sampling_params"),
        (HELLO, {"tools": [{"type": "function"}]}, "no use of tools"),
        (HELLO, {"chat_template": "{{ raise_exception('no users') }}"}, "refuses.*no users"),
    ],
)
def test_a_bad_conversation_is_refused(llm, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        llm.chat(messages, ONE, **options)
