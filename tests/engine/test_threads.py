"""Many threads in one `LLM`, finalizers that run in mid-step, and interrupts at any line."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import forerun
from forerun import SamplingParams
from tests.models import random_prompts, tiny_llm, tiny_model, tiny_tokenizer, token_ids

TOKENIZER = tiny_tokenizer()
PROMPTS = random_prompts([6, 3, 20, 11, 5, 9, 14, 2])
PARAMS = [SamplingParams(seed=seed, max_tokens=10 + seed, logprobs=0) for seed in range(8)]
PATIENCE = 120


def text_llm(worker="ngram", dtype=torch.float64, **options):
    model = tiny_model(dtype=dtype, vocab_size=len(TOKENIZER), num_hidden_layers=1)
    return tiny_llm(worker, model, tokenizer=TOKENIZER, **options)


def in_threads(*calls):
    """Daemons, so that a deadlock fails the test and doesn't hang it."""
    outcomes = {}

    def run(index):
        try:
            outcomes[index] = calls[index]()
        except BaseException as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=[i], daemon=True) for i in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()
    for outcome in outcomes.values():
        if isinstance(outcome, BaseException):
            raise outcome
    return [outcomes[index] for index in range(len(calls))]


def summary(result):
    assert len(result.logprobs) == len(result.token_ids)
    return result.token_ids, result.text, result.finish_reason


def by_generate(llm, *request):
    return summary(llm.generate(*request)[0])


def by_stream(llm, *request):
    texts, tokens, results = zip(*llm.stream(*request), strict=True)
    return [token for some in tokens for token in some], "".join(texts), results[-1].finish_reason


def by_steps(llm, *request):
    result = llm.submit(*request)
    while result.finish_reason is None:
        llm.step()
    return summary(result)


def hold_first_step(llm, until):
    """Keeps the first step open until `until` holds, and returns each step's batch size."""
    sizes = []

    def hook(*_):
        while not sizes and not until():
            threading.Event().wait(0.002)
        sizes.append(len(llm.core.scheduler.running))

    llm.worker.register_forward_pre_hook(hook)
    return sizes


@pytest.mark.parametrize("worker", ["ngram", "tree"])
def test_threads_share_batches_and_get_what_they_would_alone(worker):
    llm = text_llm(worker)
    expected = [summary(result) for result in llm.generate(PROMPTS, PARAMS)]
    sizes = hold_first_step(llm, lambda: len(llm.driver._callers) == len(PROMPTS))
    ways = [by_generate, by_stream, by_steps] * 3
    calls = [partial(ways[i], llm, PROMPTS[i], PARAMS[i]) for i in range(len(PROMPTS))]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert in_threads(*calls) == expected
    finally:
        sys.setswitchinterval(interval)
    assert max(sizes) == len(PROMPTS)
    assert not llm.step()


def test_a_short_request_returns_while_another_thread_goes_on_stepping():
    llm, has_returned, has_begun = text_llm(), threading.Event(), threading.Event()

    def long_mask(path):
        has_begun.set()
        if len(path) < 20:
            threading.Event().wait(0 if len(llm.driver._callers) > 1 else 0.05)
        else:
            assert has_returned.wait(PATIENCE / 2)

    def short():
        has_begun.wait()
        llm.generate(PROMPTS[1], SamplingParams(max_tokens=2))
        has_returned.set()

    long = partial(llm.generate, PROMPTS[0], SamplingParams(max_tokens=24), token_mask=long_mask)
    [result], _ = in_threads(long, short)
    assert result.finish_reason == "length"


MODES = {
    "inference": torch.inference_mode,
    "grad": torch.enable_grad,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
}


@pytest.mark.parametrize("made_in", MODES)
def test_the_callers_modes_dont_matter(made_in):
    params = SamplingParams(
        seed=0, max_tokens=9, logprobs=0, frequency_penalty=1, logit_bias={1: 1}
    )
    [expected] = text_llm("ngram", torch.float32).generate(PROMPTS[0], params)
    model = tiny_model(dtype=torch.float32, vocab_size=len(TOKENIZER), num_hidden_layers=1)
    with MODES[made_in]():
        llm = forerun.LLM(model, forerun.NGramDecodingConfig(adaptive_draft_len=False))
        result = llm.submit(PROMPTS[0], params)
        llm.step()
    for mode in [nullcontext, *MODES.values()] * 3:
        with mode():
            before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
            llm.step()
            assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == before
    assert result.token_ids == expected.token_ids
    ours, theirs = ([one.logprob for one in each.logprobs] for each in (result, expected))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_weights_change_only_between_steps():
    llm, new = tiny_llm("ngram"), tiny_model(seed=5)
    greedy, has_begun = SamplingParams(temperature=0, max_tokens=30), threading.Event()
    old = llm.generate(PROMPTS[0], greedy)[0].token_ids
    hold_first_step(llm, lambda: has_begun.set() or len(llm.driver._callers) == 2)
    [result], _ = in_threads(
        partial(llm.generate, PROMPTS[0], greedy),
        lambda: has_begun.wait() and llm.update_weights(new.state_dict()),
    )
    rest = tiny_llm(None, new).generate(PROMPTS[0] + old[:1], greedy)[0].token_ids
    assert result.token_ids == old[:1] + rest[:29] != old


def test_an_abort_from_another_thread_has_ended_the_request_when_it_returns():
    llm, has_begun = text_llm(), threading.Event()
    result = llm.submit(PROMPTS[0], PARAMS[7])
    hold_first_step(llm, lambda: has_begun.set() or len(llm.driver._callers) == 2)

    def abort():
        has_begun.wait()
        llm.abort(result)
        return result.finish_reason, len(result.token_ids)

    assert in_threads(partial(by_generate, llm, PROMPTS[1], PARAMS[1]), abort)[1] == ("abort", 1)


def test_a_step_cant_wait_for_itself():
    llm = text_llm()
    [result] = llm.generate(PROMPTS[0], PARAMS[0], token_mask=lambda path: llm.step())
    assert "can't wait for the LLM" in result.error


def test_a_watcher_sees_every_threads_steps_and_fails_in_its_own():
    llm, updates = text_llm(), []
    request = partial(llm.generate, PROMPTS[0], PARAMS[0])
    with llm.watch(updates.append):
        [[result]] = in_threads(request)
    request()
    assert {update.request_id for update in updates} == {result}
    assert [token for one in updates for token in one.new_tokens][:10] == result.token_ids

    with pytest.raises(ZeroDivisionError), llm.watch(lambda update: 1 / 0):
        [[other]] = in_threads(request)
    assert other.token_ids == result.token_ids


def test_ranks_take_requests_from_one_thread_at_a_time():
    llm = text_llm()
    llm.submit(PROMPTS[0], PARAMS[0])
    llm.core.table.ranks = object()
    with pytest.raises(RuntimeError, match="only one thread"):
        in_threads(partial(llm.submit, PROMPTS[1], PARAMS[1]))


class AtLine:
    """Calls `action` at the `index`th line of `places` that runs, and notes all those lines."""

    def __init__(self, index, action, places):
        self.index, self.action, self.places, self.lines = index, action, places, []

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(lambda frame, *_: self._line if self._is_ours(frame) else None)
        return self

    def __exit__(self, *_):
        sys.settrace(self._before)

    def _is_ours(self, frame):
        return frame.f_code.co_filename.startswith(self.places)

    def _line(self, frame, event, _):
        if event == "line":
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(self.lines) - 1 == self.index:
                self.action()
        return self._line


def chosen_lines(run, count):
    """Has `run` count its lines, and picks one moment for each of `count` different ones."""
    moments, rng = {}, random.Random(0)
    for index, line in enumerate(run(-1)):
        moments.setdefault(line, []).append(index)
    chosen = [rng.choice(indices) for indices in moments.values()]
    return rng.sample(chosen, min(count, len(chosen)))


PACKAGE = Path(forerun.__file__).parent
FRONT = tuple(str(PACKAGE / "engine" / name) for name in ("driver", "request", "llm", "streaming"))
EVERYWHERE = (str(PACKAGE),)


def interrupt():
    raise KeyboardInterrupt


def check_interrupts(way, places, count, worker="ngram"):
    # The bystanders end by a stop string and by length. One has a grammar, and is preempted.
    llm = text_llm(worker, max_seq_len=36, kv_cache_tokens=36, prefix_caching=False)
    letters = dict.fromkeys(TOKENIZER.encode("abcdef"), 50.0)
    short = partial(SamplingParams, seed=1, max_tokens=6, logprobs=0, logit_bias=letters)
    prompts = random_prompts([13, 14, 3])
    stop = llm.generate(prompts[0], short())[0].text[3:6]
    string = short(presence_penalty=1, json_schema={"type": "string", "pattern": "^(a[bc])*$"})
    params = [short(stop=stop), string, short(max_tokens=3)]
    results = llm.generate(prompts, params)
    expected = [summary(result) for result in results]
    assert [reason for *_, reason in expected] == ["stop", "length", "length"]
    assert results[1].stats.preemptions or worker != "ngram"

    def run(index):
        bystanders = [llm.submit(*request) for request in zip(prompts[:2], params, strict=False)]
        with suppress(KeyboardInterrupt), AtLine(index, interrupt, places) as trace:
            way(llm, prompts[2], params[2])
        # Another thread, as the turn must have been given up.
        in_threads(lambda: all(iter(llm.step, False)))
        assert [summary(one) for one in bystanders] == expected[:2], trace.lines[-1]
        assert not llm.core.has_work
        return trace.lines

    chosen = chosen_lines(run, count)
    for index in chosen:
        run(index)
    assert way(llm, prompts[2], params[2]) == expected[2]
    return len(chosen)


@pytest.mark.parametrize(
    ("way", "places", "count"),
    [(by_generate, FRONT, 70), (by_stream, FRONT, 30), (by_generate, EVERYWHERE, 70)],
)
def test_an_interrupt_at_any_line_harms_no_other_request(way, places, count):
    # An interrupt in leaving one of torch's modes leaves its thread in that mode.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(check_interrupts, way, places, count).result() == count


def test_a_stream_that_is_collected_in_mid_step_harms_no_request():
    llm = text_llm()
    short = SamplingParams(seed=0, max_tokens=3, logprobs=0)
    expected = token_ids(llm.generate(PROMPTS[:2], short))

    def run(index):
        cycle = [llm.stream(PROMPTS[2], SamplingParams(seed=0, max_tokens=50))]
        dropped = next(cycle[0]).generation
        with AtLine(index, cycle.clear, (str(PACKAGE / "engine"),)) as trace:
            assert token_ids(llm.generate(PROMPTS[:2], short)) == expected
        cycle.clear()
        assert (dropped.finish_reason, llm.core.has_work) == ("abort", False)
        return trace.lines

    for index in chosen_lines(run, 40):
        run(index)

    cycle = [llm.stream(PROMPTS[2], SamplingParams(max_tokens=50))]
    dropped = next(cycle[0]).generation
    cycle.append(cycle)
    del cycle
    llm.generate(
        PROMPTS[0], SamplingParams(max_tokens=1), token_mask=lambda _: gc.collect() and None
    )
    assert dropped.finish_reason == "abort"


if __name__ == "__main__":
    for way, worker in [(by_generate, "ngram"), (by_stream, "tree")]:
        print(way.__name__, worker, check_interrupts(way, EVERYWHERE, 10**6, worker), "lines")
