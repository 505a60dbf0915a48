"""Prompt files, in the shapes that benchmarks and chat data sets give them."""

import gzip
import json

import pytest

from forerun.cli import prompts
from forerun.cli.prompts import read_prompts, take_per_category

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
HUMAN, GPT = {"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}


def read(folder, entries):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return read_prompts(folder / "a.jsonl")


@pytest.mark.parametrize(
    ("entry", "question"),
    [
        ({"question_id": 81, "turns": ["Why?", "And then?"], "reference": ["", ""]}, "Why?"),
        ({"turns": [{"content": "Why?"}]}, "Why?"),
        ({"messages": [USER, ANSWER]}, "Why?"),
        ({"messages": [SYSTEM, USER, ANSWER, USER, ANSWER]}, [SYSTEM, USER]),
        ({"messages": [USER, ANSWER, USER]}, [USER, ANSWER, USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]}, "Why?"),
        ({"custom_id": "1", "body": {"model": "m", "messages": [SYSTEM, USER]}}, [SYSTEM, USER]),
        ({"conversations": [HUMAN, GPT, HUMAN, GPT]}, "Why?"),
        ({"conversations": [GPT, HUMAN, GPT]}, "Why?"),
        ({"conversations": [USER, ANSWER]}, "Why?"),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
        ([SYSTEM, USER], [SYSTEM, USER]),
        ({"question": "Why?", "answer": "Because."}, "Why?"),
        ({"instruction": "Add.", "input": "1, 2", "text": "Add. 1, 2. 3"}, "Add.\n\n1, 2"),
    ],
)
def test_each_shape_gives_its_question(entry, question, tmp_path):
    assert [prompt.question for prompt in read(tmp_path, [entry] * 2)] == [question] * 2


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcafé\r\n\r\nb\u2028c  \r\n"),
        ("a.JSONL", '\ufeff{"prompt": "café", "id": 1}\r\n  \r\n"b\u2028c"'),
        ("a.json", '\ufeff[\r\n{"prompt": "café"},\r\n"b\u2028c"]'),
        ("a.json", '{"prompt":\n "café"}\n{"prompt": "b\u2028c"}\n'),
    ],
)
def test_files_load_as_people_save_them(name, content, suffix, pack, tmp_path):
    path = tmp_path / (name + suffix)
    path.write_bytes(pack(content.encode()))
    assert [prompt.question for prompt in read_prompts(path)] == ["café", "b\u2028c"]


def test_entries_that_give_no_prompt_are_skipped_and_counted(tmp_path):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    entries = ["a", {"conversations": []}, {"conversations": [GPT]}, "\ud83d", " ", [picture]]
    with pytest.warns(UserWarning, match="skipped 5 of 6 entries. The first, line 2"):
        assert [prompt.question for prompt in read(tmp_path, entries)] == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'"a"\n\n{"prompt": ', "line 3 is not valid JSON"),
        ("a.json", b'["a", {"id": 1}]', "entry 2 has no text"),
        ("a.json", b"[" * 50_000, "nested too deeply"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"abc")[:-9], "gzip"),
        ("a.txt.gz", gzip.compress(b"a" * 200_000), "over 100,000 characters"),
        ("a.parquet", b"PAR1", "must be in a .txt"),
        ("a.json", b"[]", "no prompts"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(name, content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_CHARACTERS", 100_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_prompts(tmp_path / name)


def test_spec_bench_has_six_tasks_and_mt_bench_keeps_its_eight(tmp_path):
    eight = ["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem"]
    eight.append("humanities")
    five = ["translation", "summarization", "qa", "math_reasoning", "rag"]
    entries = [{"category": name, "turns": [name]} for name in eight + five]
    assert [prompt.category for prompt in read(tmp_path, entries[:8])] == eight
    whole = read(tmp_path, entries)
    assert [prompt.category for prompt in whole] == ["mt_bench"] * 8 + five
    assert [prompt.text for prompt in take_per_category(whole, 2)] == ["writing", "coding", *five]
