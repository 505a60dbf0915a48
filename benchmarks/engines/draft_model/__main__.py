"""A model and its draft model in Forerun, llama.cpp and transformers: CPU, bfloat16, batch 1.

The contenders take turns on each prompt. Every answer is saved at once, and the same command goes
on from where it stopped. It needs the gguf package, and llama.cpp built for this CPU.
"""

import argparse
import json
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.demo_model import MODEL as SMALL
from benchmarks.demo_model import ROOT
from benchmarks.engines.agreement import check_greedy
from benchmarks.engines.draft_model import contenders, report
from benchmarks.engines.draft_model.contenders import Contender, Question
from benchmarks.engines.draft_model.llama_server import ask, llama_server
from benchmarks.engines.gguf_file import write_gguf
from benchmarks.machine import describe_machine
from forerun import LLM
from forerun.checkpoints.drafter import default_config, load_speculation
from forerun.cli.options import load_model
from forerun.cli.prompts import read_prompts
from forerun.config.ngram import DEFAULT_NGRAM_TREE
from forerun.distill.prompts import encode

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The draft model's quantisation, and then llama-server's options.
LLAMA_CPP_SETTINGS = [
    "Q4_0 --spec-draft-n-max 7 --spec-draft-p-min 0.4 --spec-draft-sampling probabilistic "
    "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 7"
]
ASSISTED = "transformers, assisted"
WARM_UP, WARM_UP_TOKENS = "Name some uses of a paper clip.", 16
# Cells that drafts take past an answer's end.
OVERHANG = 128


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.engines.draft_model", description=__doc__
    )
    add = parser.add_argument
    add("prompts", type=Path, nargs="+", help="Prompt files, such as Spec-Bench's question.jsonl.")
    add("--model", default=MODEL, help="A Llama model's hub id or folder.")
    add("--drafter", default=SMALL)
    add("--llama-cpp", type=Path, help="The folder of llama-server and llama-quantize.")
    add("--llama-cpp-setting", action="append", help=f"Repeatable. Default: {LLAMA_CPP_SETTINGS}")
    add("--every", type=int, default=1, help="Take every Nth prompt.")
    add("--first", type=int, default=0, help="Begin with this prompt, counted from 0.")
    add("--max-tokens", type=int, default=128)
    add("--temperatures", type=float, nargs="+", default=[0.0, 0.7])
    add("--plain-tokens", type=int, help="Time only this many of plain decoding's steady steps.")
    add("--transformers-every", type=int, default=1, help="Give it every Nth of those prompts.")
    add("--skip", default="^$", help="Leave out what matches this, in 'NAME at TEMPERATURE'.")
    add("--out", type=Path, default=ROOT / "results" / "draft-model.json")
    arguments = parser.parse_args(words)
    if min(arguments.every, arguments.transformers_every) < 1 or arguments.first < 0:
        parser.error("--every and --transformers-every must be at least 1, and --first at least 0")
    if min(arguments.max_tokens, arguments.plain_tokens or 2) < 2:
        parser.error("--max-tokens and --plain-tokens must be at least 2")
    if len({path.name for path in arguments.prompts}) < len(arguments.prompts):
        parser.error("the prompt files must have different names")
    return arguments


class Race:
    """Loads the models. `servers` stops llama.cpp when it closes."""

    def __init__(self, arguments: argparse.Namespace, servers: ExitStack) -> None:
        self._arguments = arguments
        files = {path.name: read_prompts(path) for path in arguments.prompts}
        self._target, self._tokenizer = load_model(arguments.model, "bfloat16", "cpu")
        self._config = default_config(self._target, arguments.drafter)
        _, self._drafter = load_speculation(self._target, self._config)
        plain = LLM(self._target, tokenizer=self._tokenizer, max_batch_size=1)
        self._warm_up = encode(plain, WARM_UP)
        self._prompts = [
            (name, index, prompts[index].category, encode(plain, prompts[index].question))
            for name, prompts in files.items()
            for index in range(arguments.first, len(prompts), arguments.every)
        ]
        longest = max(len(prompt) for *_, prompt in self._prompts)
        self._cells = longest + arguments.max_tokens + OVERHANG
        self._pair = [
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
            for name in (arguments.model, arguments.drafter)
        ]
        self._about = {"model": arguments.model, "drafter": arguments.drafter}
        self._about |= {"max_tokens": arguments.max_tokens}
        self._peers = dict(self._llama_cpp(servers)) if arguments.llama_cpp else {}
        self._peers[ASSISTED] = partial(contenders.in_transformers, *self._pair)

    def line_up(self) -> dict[str, Contender]:
        """Starts our engines, with their default configs. Each times its own steps as it starts."""
        options: dict[str, Any] = {"max_batch_size": 1, "max_seq_len": self._cells}
        engine = partial(LLM, self._target, prefix_caching=False, **options)
        engines = {
            report.OURS: engine(self._config, draft_model=self._drafter),
            "Forerun, n-gram tree": engine(DEFAULT_NGRAM_TREE),
            report.PLAIN: engine(),
        }
        ours = {name: partial(contenders.in_forerun, llm) for name, llm in engines.items()}
        return {**ours, **self._peers}

    def warm_up(self, line_up: Mapping[str, Contender], max_tokens: int = WARM_UP_TOKENS) -> None:
        """Also checks that each contender runs the same model."""
        for name, contender in line_up.items():
            tokens = contender(Question(self._warm_up, max_tokens, 0, 0)).tokens
            check_greedy(name, self._pair[0], self._warm_up, tokens)

    def run(self, line_up: Mapping[str, Contender]) -> Iterator[list[report.Record]]:
        """Times what `--out` lacks. Gives all the records so far after each prompt."""
        arguments, out = self._arguments, self._arguments.out
        about = self._about | {"machine": describe_machine()}
        results = json.loads(out.read_text()) if out.exists() else about | {"records": []}
        if any(results.get(key) != value for key, value in about.items()):
            raise ValueError(f"{out} holds a run with other settings: choose another --out")
        records, fields = results["records"], ("contender", "file", "prompt", "temperature")
        done = {tuple(record[field] for field in fields) for record in records}
        for temperature, (file, index, task, prompt) in product(
            arguments.temperatures, self._prompts
        ):
            for name, contender in line_up.items():
                key = name, file, index, temperature
                if key in done or self._skips(name, index, temperature):
                    continue
                limit = (name == report.PLAIN and arguments.plain_tokens) or arguments.max_tokens
                answer = contender(Question(prompt, limit, temperature, seed=index))
                record = dict(zip(fields, key, strict=True)) | answer._asdict()
                record |= {"task": task, "prompt_tokens": len(prompt), "tokens": len(answer.tokens)}
                records.append(
                    record | {"cut_short": record["tokens"] == limit < results["max_tokens"]}
                )
                out.parent.mkdir(parents=True, exist_ok=True)
                out.with_suffix(".partial").write_text(json.dumps(results))
                out.with_suffix(".partial").replace(out)
            yield records

    def _skips(self, name: str, index: int, temperature: float) -> bool:
        arguments = self._arguments
        is_thinned = name == ASSISTED and index // arguments.every % arguments.transformers_every
        return bool(is_thinned or re.search(arguments.skip, f"{name} at {temperature}"))

    def _llama_cpp(self, servers: ExitStack) -> Iterator[tuple[str, Contender]]:
        programs, folder = self._arguments.llama_cpp, ROOT / ".peers"
        model, small = (folder / f"{Path(one.name_or_path).name}.gguf" for one in self._pair)
        for path, loaded in zip((model, small), self._pair, strict=True):
            if not path.exists():
                write_gguf(loaded, path.with_suffix(".partial"), self._tokenizer)
                path.with_suffix(".partial").replace(path)
        for number, setting in enumerate(self._arguments.llama_cpp_setting or LLAMA_CPP_SETTINGS):
            quantisation, *tuning = shlex.split(setting)
            quantised = small.with_suffix(f".{quantisation}.gguf")
            if not quantised.exists():
                command = [programs / "llama-quantize", small, quantised, quantisation]
                subprocess.run(command, check=True, capture_output=True)
            options = ["--model", model, "--model-draft", quantised, "--spec-type", "draft-simple"]
            options += ["--threads", torch.get_num_threads(), "--ctx-size", self._cells]
            options += ["--parallel", 1, "--cache-ram", 0, "--no-ui", *tuning]
            log = folder / f"llama-server-{number}.log"
            address = servers.enter_context(llama_server(programs / "llama-server", options, log))
            self._about["llama_cpp"] = ask(address, "props")["build_info"]
            yield f"llama.cpp, {setting}", partial(contenders.in_llama_cpp, address)


def main() -> None:
    disable_progress_bar()
    with ExitStack() as servers:
        race = Race(parse_arguments(), servers)
        race.warm_up(line_up := race.line_up())
        records: list[report.Record] = []
        for records in race.run(line_up):
            print(f"{len(records)} answers", end="\r", flush=True)
    print(*report.tables(records), sep="\n")


if __name__ == "__main__":
    main()
