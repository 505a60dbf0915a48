"""What a call launches, reads and allocates, and that its programs may run in any order."""

import itertools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.verify.interpreter import count_traffic
from forerun.kernels import backend
from forerun.kernels.verify import schedule, verify
from tests.kernels.launches import guarded
from tests.kernels.verify.support import certain, emitted, run, sampling_batch
from tests.kernels.verify.test_properties import Call, check

METHODS = ["match", "rejection", "block"]
interpreter_only = pytest.mark.parametrize("device", ["interpreter"], indirect=True)


def traffic_in_rows(logits, drafts, params, **keywords):
    positions = torch.zeros(len(drafts), dtype=torch.int32)
    with count_traffic() as traffic:
        verify(logits, drafts, params, positions, **keywords)
    return traffic.launches, traffic.bytes_read / logits[0, 0].nbytes


@interpreter_only
@pytest.mark.parametrize("poisoned_memory", [None], ids=["unpoisoned"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {}], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("name", "rows"), [("serial", 2), ("skipping", 2), ("parallel", 4)])
def test_one_launch_reads_each_needed_row_once(device, monkeypatch, options, name, rows):
    monkeypatch.setattr(schedule, "walks_serially", lambda *shape: name == "serial")
    monkeypatch.setattr(schedule, "skips_rows", lambda programs: name == "skipping")
    # Unsplit, the interpreter takes the rows in depth order, as a GPU does.
    monkeypatch.setattr(schedule, "count_splits", lambda *shape: 2 if name == "parallel" else 1)
    logits = certain([[1, 2, 3, 4]], vocab=16_384).bfloat16()
    traffic = traffic_in_rows(logits, torch.tensor([[1, 9, 3]]), sampling_batch(device, **options))
    assert traffic[0] == 1
    assert rows <= traffic[1] <= rows * 1.1


@interpreter_only
def test_top_p_sweeps_a_heavy_tail_a_few_times(device):
    order = torch.randperm(151_936, generator=torch.Generator().manual_seed(0)) + 1
    logits = (12 - 1.2 * order.log()).bfloat16()[None, None]
    params = sampling_batch(device, top_p=0.95)
    _, rows = traffic_in_rows(logits, torch.zeros(1, 0, dtype=torch.int32), params)
    # A sweep counts as three rows, since each logit comes with its block's int32 number.
    assert round(rows) <= 1 + 5 * 3


@pytest.mark.parametrize("num_drafts", [3, 7, 31, 63])
def test_large_batches_read_only_the_accepted_path(num_drafts):
    assert schedule.walks_serially(256, num_drafts + 1, num_drafts)
    assert not schedule.walks_serially(1, num_drafts + 1, num_drafts)


def test_the_parallel_schedule_never_runs_out_of_counters():
    for nodes in range(1, 258):
        batch = next(b for b in itertools.count(1) if schedule.walks_serially(b, nodes, nodes - 1))
        assert (batch - 1) * (nodes + 2) <= schedule.ARRIVAL_COUNTERS


@interpreter_only
@pytest.mark.parametrize("method", METHODS)
def test_programs_may_run_in_any_order(device, monkeypatch, set_schedule, method):
    from triton.runtime.interpreter import InterpreterBuilder

    set_grid_dim, set_grid_idx = InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx
    rng, waiting = random.Random(0), []

    def shuffle(builder, *grid):
        waiting[:] = itertools.product(*map(range, grid))
        rng.shuffle(waiting)
        set_grid_dim(builder, *grid)

    monkeypatch.setattr(InterpreterBuilder, "set_grid_dim", shuffle)
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda b, *_: set_grid_idx(b, *waiting.pop())
    )
    set_schedule("skipping")
    calls = (Call(seed, method, 3) for seed in itertools.count(5000))
    for call in itertools.islice((c for c in calls if c.vocab > 512 and c.width > 1), 3):
        check(call, device)


@pytest.mark.parametrize("vocab", [32_000, 49_152, 151_936])
@pytest.mark.parametrize("dense", [False, True])
def test_scratch_is_at_most_a_twentieth_of_a_bf16_row(vocab, dense):
    config = schedule.configure(vocab, sampling=True, truncates=True, dense=dense)
    assert 4 * config.unit <= 0.05 * 2 * vocab


class LargestAllocation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs = {arg.untyped_storage().data_ptr() for arg in args if torch.is_tensor(arg)}
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in inputs:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("method", METHODS)
def test_no_call_reads_back(native_device, method):
    for seed in range(12):
        arguments = Call(seed, method, 2).arguments(native_device)
        # In inference mode, `bool(tensor)` reaches the guard under a name that it doesn't know.
        with guarded():
            verify(**arguments)


def test_256_chains_of_7_need_no_float32_copy(native_device):
    row = torch.zeros(1, 1, 151_936, dtype=torch.bfloat16, device=native_device)
    logits, drafts = row.expand(256, 8, -1), row.new_zeros(256, 7, dtype=torch.int32)
    params = sampling_batch(native_device, 256, temperature=0.7)
    with LargestAllocation() as largest:
        verify(logits, drafts, params, drafts[:, 0], None, logits[:, :7], "rejection")
    assert 0 < largest.bytes <= 0.01 * logits.nbytes


@pytest.mark.parametrize("packed", [False, True])
def test_offsets_beyond_32_bits(device, packed):
    if device.type == "cpu" and not backend.uses_triton(torch.zeros(1)):
        pytest.skip("PyTorch does its own addressing")
    # Only the four rows are ever touched, so on the CPU the rest takes no memory.
    memory = torch.empty(3 * 2**30 + 8, dtype=torch.bfloat16, device=device)
    rows = memory.as_strided((4, 8), (2**30, 1)).copy_(certain([1, 2, 3, 4]))
    if packed:
        assert emitted(run(device, rows, [[1], [3]], offsets=[0, 2, 4])) == [[1, 2], [3, 4]]
    else:
        assert emitted(run(device, rows[:, None], [[]] * 4)) == [[1], [2], [3], [4]]
