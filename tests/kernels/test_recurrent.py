"""The recurrent kernels, against a float64 oracle that walks one branch at a time."""

import math

import pytest
import torch

from forerun.kernels import backend
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.recurrent import RecurrentPass
from forerun.testing.probes import FailingAllocation, no_read_back
from tests.kernels import sm90

SLOTS = 8
BUSH = [-1, 0, 0, 1, 2, 1, 4, 6, 0, 7]


def chain(length):
    return list(range(-1, length - 1))


def branch(parents, row):
    return [] if row < 0 else [*branch(parents, parents[row]), row]


class Batch:
    """Requests of (slot, start, each row's parent, the last accepted row or None for a prompt)."""

    def __init__(self, requests, device, spare_rows=0):
        self.requests, self.device = requests, device
        slots, starts, trees, leaves = zip(*requests, strict=True)
        counts = [len(parents) for parents in trees]
        self.offsets = [sum(counts[:i]) for i in range(len(counts) + 1)]
        self.num_rows = self.offsets[-1] + spare_rows
        tree = None
        if any(parents != chain(len(parents)) for parents in trees):
            width = max(n for n, leaf in zip(counts, leaves, strict=True) if leaf is not None)
            ancestors = torch.zeros(self.num_rows, width, dtype=torch.bool)
            for first, (_, _, parents, leaf) in zip(self.offsets, requests, strict=False):
                for row in range(len(parents) * (leaf is not None)):
                    ancestors[first + row, branch(parents, row)] = True
            tree_starts = [start + len(p) * (leaf is None) for _, start, p, leaf in requests]
            tree = TreeMask(self.tensor(tree_starts), ancestors.to(device))
        limits = tuple(count + spare_rows for count in counts)
        columns = map(self.tensor, (slots, self.offsets, starts))
        self.layout = RowLayout(*columns, limits, self.num_rows, tree)
        paths = [branch(parents, leaf or 0) for _, _, parents, leaf in requests]
        longest = max(map(len, paths)) + 1
        self.path = self.tensor([path + [-1] * (longest - len(path)) for path in paths]).int()
        self.keeps_all = self.tensor([leaf is None for leaf in leaves])

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def random(self, *shape, dtype=torch.float32):
        """[T, *shape], as a view whose rows are apart."""
        return torch.randn(self.num_rows, 2, *shape).to(self.device, dtype)[:, 0]

    def states(self, *shape, dtype=torch.float32):
        """NaN in every slot that no request continues."""
        states = torch.full((SLOTS, *shape), torch.nan)
        for slot, start, _, _ in self.requests:
            states[slot] = torch.randn(shape) if start else torch.nan
        return states.to(self.device, dtype)

    def walk(self, states, step):
        """Every row's output, and the states after the commit. `step` gives (output, state)."""
        outputs, committed = [], states.double().cpu()
        for first, (slot, start, parents, leaf) in zip(self.offsets, self.requests, strict=False):
            after = {-1: committed[slot].clone() if start else torch.zeros_like(committed[slot])}
            for row, parent in enumerate(parents):
                output, after[row] = step(after[parent], first + row)
                outputs.append(output)
            committed[slot] = after[len(parents) - 1 if leaf is None else leaf]
        return torch.stack(outputs), committed


BATCHES = {
    "one row each": ([(2, 5, chain(1), 0), (0, 0, chain(1), None)], 0),
    "chains": ([(3, 7, chain(4), 0), (1, 1, chain(4), 1), (4, 2, chain(3), 2)], 0),
    "trees and prompts": (
        [(5, 9, BUSH, 9), (0, 3, BUSH[:6], 5), (6, 4, BUSH[:3], 0), (1, 0, chain(12), None)],
        0,
    ),
    "ragged, with padding rows": ([(7, 2, BUSH[:5], 4), (2, 6, chain(2), None)], 3),
}
LONG_BATCHES = {
    "long prompts": ([(1, 0, chain(150), None), (2, 3, chain(70), None), (0, 4, BUSH, 6)], 2),
    "a large tree": ([(4, 8, [-1] + [i // 2 for i in range(99)], 90)], 0),
}


def scan_inputs(batch, key_heads, heads, key_size, value_size, dtype=torch.float32):
    keys = batch.random(key_heads, key_size, dtype=dtype)
    keys /= keys.norm(dim=-1, keepdim=True)
    return (
        batch.random(key_heads, key_size, dtype=dtype),
        keys,
        batch.random(heads, value_size, dtype=dtype),
        -(batch.random(heads) ** 2) * torch.logspace(-2, 1, heads, device=batch.device),
        batch.random(heads, dtype=dtype).sigmoid(),
    )


def check_scan(batch, delta_rule, sizes=(2, 4, 6, 5), dtype=torch.float32):
    torch.manual_seed(0)
    key_heads, heads, key_size, value_size = sizes
    inputs = scan_inputs(batch, *sizes, dtype)
    queries, keys, values, log_decays, rates = (tensor.double().cpu() for tensor in inputs)

    def step(state, row):
        outputs, state = [], state.clone()
        for head in range(heads):
            query, key = (x[row, head * key_heads // heads] for x in (queries, keys))
            state[head] *= log_decays[row, head].exp()
            if delta_rule:
                state[head] @= torch.eye(key_size) - rates[row, head] * key.outer(key)
            state[head] += rates[row, head] * values[row, head].outer(key)
            outputs.append(state[head] @ query)
        return torch.stack(outputs), state

    states = batch.states(heads, value_size, key_size)
    check(batch, states, step, lambda rows: rows.scan(*inputs, states, delta_rule=delta_rule))


def check(batch, states, step, run):
    expected, committed = batch.walk(states, step)
    before, rows = states.clone(), RecurrentPass(batch.layout)
    outputs = run(rows)
    tolerance = 5e-5 if outputs.dtype == torch.float32 else 2e-2
    real = outputs[: len(expected)].double().cpu()
    torch.testing.assert_close(real, expected, atol=tolerance, rtol=tolerance)
    assert outputs.isfinite().all()
    torch.testing.assert_close(states, before, atol=0, rtol=0, equal_nan=True)
    rows.commit(batch.path, batch.keeps_all)
    torch.testing.assert_close(states.double().cpu(), committed, atol=5e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize("delta_rule", [True, False], ids=["delta rule", "mamba2"])
@pytest.mark.parametrize("name", BATCHES)
def test_scan_follows_each_branch(name, delta_rule, device):
    requests, spare_rows = BATCHES[name]
    check_scan(Batch(requests, device, spare_rows), delta_rule)


@pytest.mark.parametrize("delta_rule", [True, False], ids=["delta rule", "mamba2"])
@pytest.mark.parametrize("name", LONG_BATCHES)
def test_scan_over_more_than_a_chunk(name, delta_rule, native_device):
    requests, spare_rows = LONG_BATCHES[name]
    check_scan(Batch(requests, native_device, spare_rows), delta_rule)


@pytest.mark.parametrize("delta_rule", [True, False], ids=["delta rule", "mamba2"])
def test_prompts_in_chunks_beside_decoding_requests(delta_rule, device):
    """The last is a long chain of drafts, which is only partly accepted."""
    requests = [(0, 4, BUSH[:4], 3), (1, 0, chain(97), None), (3, 2, chain(2), None)]
    requests += [(2, 3, chain(64), None)]
    check_scan(Batch(requests, device, spare_rows=62), delta_rule, (1, 2, 6, 5))
    check_scan(Batch([(5, 1, chain(65), 2)], device), delta_rule, (1, 1, 40, 68))


def test_a_prompt_that_repeats_one_key_stays_exact(device):
    """Each write then undoes the one before, which a series for the chunk's inverse would miss."""
    batch = Batch([(0, 0, chain(64), None)], device)
    values, states = batch.random(1, 1), batch.states(1, 1, 1)
    ones, rows = torch.ones_like(values), RecurrentPass(batch.layout)
    outputs = rows.scan(ones, ones, values, 0 * ones[:, 0], ones[:, 0], states, delta_rule=True)
    torch.testing.assert_close(outputs, values)


def test_the_commit_does_not_run_a_prompt_again(device):
    if not backend.uses_triton(torch.empty(0, device=device)):
        pytest.skip("PyTorch's commit is one product over the rows")
    batch = Batch([(0, 0, chain(64), None)], device)
    ones, states = torch.ones(64, 1, 1, device=device), batch.states(1, 1, 1)
    keys, rows = ones.clone(), RecurrentPass(batch.layout)
    rows.scan(ones, keys, ones, 0 * ones[:, 0], ones[:, 0], states, delta_rule=False)
    keys.fill_(torch.nan)
    rows.commit(batch.path, batch.keeps_all)
    assert states[0].item() == 64


def test_scan_of_wide_bfloat16_heads(device):
    check_scan(Batch([(1, 3, BUSH[:4], 3)], device), True, (1, 1, 128, 20), torch.bfloat16)


@pytest.mark.parametrize(
    ("width", "channels", "dtype"), [(4, 7, torch.float32), (2, 520, torch.bfloat16)]
)
@pytest.mark.parametrize("name", BATCHES)
def test_convolution_follows_each_branch(name, width, channels, dtype, device):
    torch.manual_seed(0)
    requests, spare_rows = BATCHES[name]
    batch = Batch(requests, device, spare_rows)
    inputs = batch.random(channels, dtype=dtype)
    weight = torch.randn(channels, width).to(device, dtype)
    bias = torch.randn(channels).to(device, dtype) if width == 4 else None

    def step(window, row):
        window = torch.cat([window, inputs[row, None].double().cpu()])
        output = (window.T * weight.double().cpu()).sum(1)
        return output if bias is None else output + bias.cpu(), window[1:]

    windows = batch.states(width - 1, channels, dtype=dtype)
    check(batch, windows, step, lambda rows: rows.convolve(inputs, weight, bias, windows))


def test_rejected_drafts_leave_no_trace(device):
    """With s <- 2 s + token: accept one of the drafts 2, 3, 4 after 1, then take 5 alone."""
    states = torch.full((1, 1, 1, 1), torch.nan, device=device)
    for start, tokens, leaf, expected in [(0, [1, 2, 3, 4], 1, 4), (2, [5], 0, 13)]:
        batch = Batch([(0, start, chain(len(tokens)), leaf)], device)
        values = batch.tensor(tokens).float().view(-1, 1, 1)
        ones, rows = torch.ones_like(values), RecurrentPass(batch.layout)
        for _ in range(2):
            rows.scan(
                ones, ones, values, ones[:, 0] * math.log(2), ones[:, 0], states, delta_rule=False
            )
        rows.commit(batch.path, batch.keeps_all)
        assert states.item() == pytest.approx(expected)


def two_layers(batch, states, windows):
    torch.manual_seed(1)
    rows = RecurrentPass(batch.layout)
    rows.convolve(batch.random(3), torch.ones(3, 4, device=batch.device), None, windows)
    rows.scan(*scan_inputs(batch, 1, 1, 4, 4), states, delta_rule=True)
    return rows


def test_a_nan_stays_in_its_request(device):
    batch = Batch([(0, 2, BUSH[:4], 3), (1, 2, BUSH[:3], 2)], device)
    inputs, states = scan_inputs(batch, 1, 1, 4, 4), batch.states(1, 4, 4)
    for tensor in inputs:
        tensor[:4] = torch.nan
    rows = RecurrentPass(batch.layout)
    assert rows.scan(*inputs, states, delta_rule=True)[4:].isfinite().all()
    rows.commit(batch.path, batch.keeps_all)
    assert states[1].isfinite().all()


def test_a_commit_that_fails_anywhere_changes_nothing(native_device):
    batch = Batch([(0, 2, BUSH, 6), (1, 2, chain(70), None)], native_device)
    before = [batch.states(1, 4, 4).nan_to_num(), batch.states(3, 3).nan_to_num()]
    tensors = [tensor.clone() for tensor in before]
    for allocation in range(1000):
        rows = two_layers(batch, *tensors)
        try:
            with FailingAllocation(allocation):
                rows.commit(batch.path, batch.keeps_all)
            break
        except torch.OutOfMemoryError:
            assert all(map(torch.equal, tensors, before))
    assert 10 < allocation < 999
    assert not any(map(torch.equal, tensors, before))


def test_a_pass_reads_nothing_back(native_device):
    batch = Batch([(0, 2, BUSH, 6), (1, 2, chain(64), None)], native_device, spare_rows=2)
    states, windows = batch.states(1, 4, 4), batch.states(3, 3)
    with no_read_back():
        two_layers(batch, states, windows).commit(batch.path, batch.keeps_all)


def test_bad_arguments_are_named():
    batch = Batch([(0, 2, chain(3), 1)], "cpu")
    rows, inputs = RecurrentPass(batch.layout), scan_inputs(batch, 2, 4, 6, 5)
    states = batch.states(4, 5, 6)
    with pytest.raises(ValueError, match=r"keys must have shape \[3, any, 5\], got \[3, 2, 6\]"):
        rows.scan(*inputs, batch.states(4, 6, 5), delta_rule=True)
    with pytest.raises(ValueError, match="3 key heads can't serve 4"):
        rows.scan(*scan_inputs(batch, 3, 4, 6, 5), states, delta_rule=True)
    with pytest.raises(TypeError, match="float32"):
        rows.scan(*inputs, states.half(), delta_rule=True)
    with pytest.raises(ValueError, match="contiguous"):
        rows.scan(*inputs, batch.states(4, 6, 5).mT, delta_rule=True)
    with pytest.raises(ValueError, match="weight must have shape"):
        rows.convolve(batch.random(3), torch.ones(3, 3), None, batch.states(3, 3))
    with pytest.raises(ValueError, match="path must have shape"):
        rows.commit(batch.path[0], batch.keeps_all)


def published_layer(delta_rule, tree):
    """A layer of Qwen3-Next, or of Nemotron-H. Beside trees, it has a prompt."""
    key_heads, heads, value_size = (16, 32, 128) if delta_rule else (8, 128, 64)
    requests = [(slot, 9, BUSH if tree else chain(4), 1) for slot in range(4)]
    batch = Batch(requests + [(4, 0, chain(100), None)] * tree, "cpu")
    channels, half = 2 * key_heads * 128 + heads * value_size, torch.bfloat16
    weight, rows = torch.empty(channels, 4, dtype=half), RecurrentPass(batch.layout)
    bias = None if delta_rule else torch.empty(channels, dtype=half)
    windows = torch.empty(SLOTS, 3, channels, dtype=half)
    rows.convolve(batch.random(channels, dtype=half), weight, bias, windows)
    queries, keys, *others = scan_inputs(batch, key_heads, heads, 128, value_size, half)
    if delta_rule:
        queries, keys = queries.float(), keys.float()
    states = torch.empty(SLOTS, heads, value_size, 128)
    rows.scan(queries, keys, *others, states, delta_rule=delta_rule)
    rows.commit(batch.path, batch.keeps_all)


@pytest.mark.parametrize("tree", [False, True], ids=["chain", "tree"])
@pytest.mark.parametrize("delta_rule", [True, False], ids=["delta rule", "mamba2"])
def test_kernels_compile_for_sm90(delta_rule, tree):
    assert len(sm90.check(published_layer, delta_rule, tree)) == 4 + 2 * tree
