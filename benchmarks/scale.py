"""Time and peak memory at ten times the usual load, and the time from start-up to the first token.

Each case runs in a new process, on the demo model in bfloat16, greedily and at fixed draft sizes.
"""

import argparse
import os
import resource
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.logging import disable_progress_bar

from benchmarks import demo_model
from benchmarks.demo_model import DSPARK, FIXED, MODEL, MTP
from benchmarks.machine import describe_machine
from forerun import LLM, DSparkDecodingConfig, NGramDecodingConfig, SamplingParams
from forerun.cli.bench import BUILT_IN_PROMPTS


class Load(NamedTuple):
    prompt: int
    output: int
    requests: int


FACTOR = 10
# By the field that grows. The others are small, so that they hide nothing.
LOADS = {"prompt": Load(200, 1, 1), "output": Load(32, 128, 1), "requests": Load(16, 4, 32)}
QUICK_LOADS = {"prompt": Load(8, 2, 1)}
WORKERS = {
    "plain": None,
    "n-gram": NGramDecodingConfig(**FIXED),
    "DSpark tree": DSparkDecodingConfig(use_dynamic_tree=True, **DSPARK, **FIXED),
}
START_UPS = {
    "plain": ["--plain"],
    "n-gram": [],
    "MTP": ["--drafter", MTP["speculative_model"]],
    "DSpark": ["--drafter", DSPARK["speculative_model"]],
}


def run_load(worker: str, load: Load) -> dict[str, float]:
    # Prompts are cut from one text, and must not spare each other any work.
    llm = LLM(MODEL, WORKERS[worker], dtype="bfloat16", device="cpu", prefix_caching=False)
    text = cycle(llm.tokenizer.encode(" ".join(prompt.text for prompt in BUILT_IN_PROMPTS)))
    prompts = [list(islice(text, load.prompt)) for _ in range(load.requests)]
    params = SamplingParams(temperature=0, max_tokens=load.output, ignore_eos=True)
    llm.generate(prompts[0][:8], params.model_copy(update={"max_tokens": 3}))
    ready_mb, start = _peak_mb(), time.perf_counter()
    results = llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    return {
        "seconds": seconds,
        "decode_steps": sum(result.stats.steps for result in results),
        "ready_mb": ready_mb,
        "peak_mb": _peak_mb(),
    }


def _peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure_growth(loads: dict[str, Load], workers: list[str]) -> list[dict[str, Any]]:
    print("| Grows | Worker | Seconds | Ratio | Decode steps | Peak MB | Over loading's peak |")
    print("|---" * 7 + "|")
    rows = []
    with ProcessPoolExecutor(1, initializer=disable_progress_bar, max_tasks_per_child=1) as fresh:
        for field, usual in loads.items():
            large = usual._replace(**{field: FACTOR * getattr(usual, field)})
            for worker in workers:
                runs = [
                    load._asdict() | fresh.submit(run_load, worker, load).result()
                    for load in (usual, large)
                ]
                rows.append({"grows": field, "worker": worker, "runs": runs})
                print(_growth_row(field, worker, *runs), flush=True)
    return rows


def _growth_row(field: str, worker: str, usual: dict[str, float], large: dict[str, float]) -> str:
    added = [run["peak_mb"] - run["ready_mb"] for run in (usual, large)]
    return (
        f"| {field}, {usual[field]} to {large[field]} | {worker} "
        f"| {usual['seconds']:.2f} to {large['seconds']:.2f} "
        f"| {large['seconds'] / usual['seconds']:.1f}x "
        f"| {usual['decode_steps']} to {large['decode_steps']} "
        f"| {usual['peak_mb']:.0f} to {large['peak_mb']:.0f} | {added[0]:.0f} to {added[1]:.0f} |"
    )


def start_up_seconds(options: list[str]) -> float:
    """From starting `forerun generate` to the first byte of its answer."""
    program = Path(sysconfig.get_path("scripts"), "forerun")
    command = [program, "generate", MODEL, BUILT_IN_PROMPTS[0].text, "--device=cpu", *options]
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, "--max-tokens=8"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Try a tiny part, and save nothing.")
    quick = parser.parse_args().quick
    machine, last_only = describe_machine(), slice(-1 if quick else None, None)
    print(f"{machine}\n")
    growth = measure_growth(QUICK_LOADS if quick else LOADS, list(WORKERS)[last_only])
    # By now the model is on disk.
    print("\n| `forerun generate` | Seconds to the first token |\n|---|---|")
    start_up = {}
    for name in list(START_UPS)[last_only]:
        start_up[name] = start_up_seconds(START_UPS[name])
        print(f"| {name} | {start_up[name]:.1f} |", flush=True)
    if not quick:
        demo_model.save("scale", {"machine": machine, "growth": growth, "start_up": start_up})


if __name__ == "__main__":
    main()
