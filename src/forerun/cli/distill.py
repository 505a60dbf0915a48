"""`forerun distill`"""

import shlex
import shutil
from pathlib import Path
from typing import Annotated, Literal

from rich.progress import TaskID
from typer import Option

from forerun import distill as distillation
from forerun.cli.options import (
    Device,
    Dtype,
    MaxTokens,
    Model,
    PromptFile,
    Revision,
    load_model,
    require_utf8,
)
from forerun.cli.prompts import read_prompts
from forerun.cli.terminal import printable, progress_bars

DEFAULTS = distillation.DistillSettings()


def distill(
    model: Model,
    out: Annotated[Path, Option(help="The folder to write the drafter to.")],
    method: Annotated[
        Literal["mtp", "dspark", "eagle3"],
        Option(help="The kind of drafter. vLLM and SGLang can read an eagle3 one too."),
    ] = "mtp",
    prompts: PromptFile = None,
    num_prompts: Annotated[
        int, Option(help="The model writes its own prompts until there are this many.")
    ] = DEFAULTS.num_prompts,
    max_tokens: MaxTokens = DEFAULTS.max_tokens,
    epochs: Annotated[int, Option(help="Passes over the data.")] = DEFAULTS.epochs,
    draft_vocab_size: Annotated[
        int, Option(help="Draft only this many of the commonest tokens.")
    ] = DEFAULTS.draft_vocab_size,
    num_nextn_predict_layers: Annotated[
        int, Option(help="The number of MTP layers.")
    ] = DEFAULTS.num_nextn_predict_layers,
    block_size: Annotated[int, Option(help="DSpark's drafts per block.")] = DEFAULTS.block_size,
    batch_size: Annotated[int, Option(help="Requests generated at once.")] = DEFAULTS.batch_size,
    seed: Annotated[int, Option(help="Seeds the data and the training.")] = DEFAULTS.seed,
    work_dir: Annotated[
        Path | None,
        Option(help="Keep data and checkpoints here. By default they go once the run is done."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a finished drafter in the output folder.")
    ] = False,
    revision: Revision = None,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Fit a drafter to a model. If it is interrupted, the same command resumes."""
    settings = distillation.DistillSettings(
        method=method,
        num_prompts=num_prompts,
        max_tokens=max_tokens,
        epochs=epochs,
        draft_vocab_size=draft_vocab_size,
        num_nextn_predict_layers=num_nextn_predict_layers,
        block_size=block_size,
        batch_size=batch_size,
        seed=seed,
    )
    require_utf8(out, work_dir)
    questions = [prompt.question for prompt in read_prompts(prompts)] if prompts else []
    target, tokenizer = load_model(model, dtype, device, revision)
    work = work_dir or out / "forerun-unfinished"
    with progress_bars() as bars:
        stages: dict[str, TaskID] = {}

        def report(stage: str, done: int, total: int, remark: str) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage, remark="")
            bars.update(stages[stage], completed=done, total=total, remark=remark)
            # A log file shows no bars until the end.
            if not bars.console.is_terminal and (stage != "Training" or done % 100 == 0):
                bars.console.print(f"{stage} {done}/{total} {remark}")

        agreement = distillation.distill(
            target, tokenizer, out, work, settings, questions, report, overwrite=overwrite
        )
    if work_dir is None:
        shutil.rmtree(work)
    folder = printable(out)
    print(f"Wrote {folder}. On held-out answers, {agreement:.1%} of its first drafts are right.")
    command = ["forerun", "generate", model, "Your prompt", "--drafter", str(out)]
    command += ["--revision", revision] if revision else []
    print(f"Try: {printable(shlex.join(command))}")
