"""The step kernels against plain Python, on ragged batches of every phase."""

import random
from itertools import accumulate

import pytest
import torch

from forerun.kernels.step import (
    DraftTensors,
    Phase,
    emit_tokens,
    lay_out_rows,
    pack_kept_rows,
    split_budget,
    stage_drafts,
)
from forerun.kernels.step.types import StepSizes
from forerun.kernels.verify import VerifyOutput
from tests.kernels.launches import check_compiles_once, guarded

VOCAB, LENGTH, PADDING_ROWS = 50, 340, 3


class Step:
    def __init__(self, device, seed, batch, size, is_tree, longest_chunk=9):
        self.rng = rng = random.Random(seed)
        self.device, self.size, self.is_tree = device, size, is_tree
        self.texts = [rng.choices(range(VOCAB), k=LENGTH) for _ in range(batch)]
        self.drafts = [rng.choices(range(VOCAB), k=size) for _ in range(batch)]
        self.parents = [
            [rng.randint(0, j) if is_tree else j for j in range(size)] for _ in self.texts
        ]
        self.survival = [sorted(rng.choices([0.25, 0.5, 1], k=size))[::-1] for _ in self.texts]
        self.work = []
        for slot in rng.sample(range(batch), batch):
            phase = rng.choice([Phase.CHUNK, Phase.LAST_CHUNK, Phase.DECODE, Phase.DECODE])
            rows = (
                rng.randint(1, size + 1) if phase == Phase.DECODE else rng.randint(1, longest_chunk)
            )
            self.work.append((slot, phase, rng.randint(0, 20), rows, rng.choice([0, 0, 2])))
        self.offered = [(rows - 1) * (phase == Phase.DECODE) for _, phase, _, rows, _ in self.work]
        self.table = self.tensor(self.texts)
        self.waiting = DraftTensors(
            self.tensor(self.drafts), self.tensor(self.parents), self.tensor(self.survival).float()
        )

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def split(self, budget):
        ranked = sorted(
            (-self.survival[work[0]][depth], depth, index)
            for index, work in enumerate(self.work)
            for depth in range(self.offered[index])
        )
        return [sum(one[2] == index for one in ranked[:budget]) for index in range(len(self.work))]

    def lay_out(self, counts=None):
        self.counts = counts or self.offered
        self.rows = [
            w[3] - a + b for w, a, b in zip(self.work, self.offered, self.counts, strict=True)
        ]
        limits, depth = tuple(work[3] for work in self.work), self.size * self.is_tree
        spare = [sum(each) + PADDING_ROWS for each in (self.rows, self.counts)]
        sizes = StepSizes(limits, spare[0], self.size, spare[1], depth, VOCAB)
        inputs = self.tensor(self.work), counts and self.tensor(counts)
        with guarded():
            return lay_out_rows(*inputs, self.table, self.waiting, sizes)

    def path_to(self, slot, node):
        return [*self.path_to(slot, self.parents[slot][node - 1]), node] if node else [0]


def padded(values, size, blank=None):
    return values + [values[-1] if blank is None else blank] * (size - len(values))


CASES = [(1, 3, False, 9), (7, 5, True, 9), (4, 20, True, 300), (9, 2, False, 9)]


@pytest.mark.parametrize("is_budgeted", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_step_is_laid_out_row_by_row(device, case, is_budgeted):
    step, counts = Step(device, 1, *case), None
    if is_budgeted:
        budget, work = sum(step.offered) // 2, step.tensor(step.work)
        with guarded():
            counts = split_budget(work, step.waiting.survival, step.size, budget)
        counts = counts.tolist()
        assert counts == step.split(budget)
    out = step.lay_out(counts)

    tokens, positions, masks, logit_rows, firsts = [], [], [], [], []
    for (slot, phase, start, *_), rows, count in zip(
        step.work, step.rows, step.counts, strict=True
    ):
        for row in range(rows):
            path = step.path_to(slot, row if phase == Phase.DECODE else 0)
            tokens.append(step.drafts[slot][row - 1] if path[-1] else step.texts[slot][start + row])
            positions.append(start + row - path[-1] + len(path) - 1)
            masks.append([node in path for node in range(step.size + 1)])
        logit_rows += range(len(tokens) - 1 - count, len(tokens))
        firsts.append(start + (1 if phase == Phase.DECODE else rows))
    size, layout = len(tokens) + PADDING_ROWS, out.layout
    assert out.input_ids.tolist() == padded(tokens, size)
    assert out.position_ids.tolist() == padded(positions, size)
    assert out.logit_rows.tolist() == padded(logit_rows, len(logit_rows) + PADDING_ROWS)
    assert out.logit_offsets.tolist() == [0, *accumulate(count + 1 for count in step.counts)]
    assert layout.offsets.tolist() == [0, *accumulate(step.rows)]
    assert out.first_positions.tolist() == firsts
    columns = layout.slots, out.phases, layout.starts, out.backlogs
    assert torch.stack(columns, 1).tolist() == [[*work[:3], work[4]] for work in step.work]
    for (slot, *_), count, *own in zip(step.work, step.counts, *out.drafts, strict=True):
        assert own[0].tolist() == padded(step.drafts[slot][:count], step.size, -1)
        assert own[1].tolist() == step.parents[slot]
        assert own[2].tolist() == padded(step.survival[slot][:count], step.size, 0)
    assert (layout.tree is not None) == step.is_tree
    if step.is_tree:
        assert layout.tree.ancestors.tolist() == padded(masks, size)
        decodes = (out.phases == Phase.DECODE).tolist()
        assert layout.tree.starts.tolist() == [a - b for a, b in zip(firsts, decodes, strict=True)]


def test_a_batch_of_more_than_one_tile(native_device):
    step = Step(native_device, 2, 300, 2, True)
    counts = split_budget(step.tensor(step.work), step.waiting.survival, 2, 100).tolist()
    assert counts == step.split(100)
    assert step.lay_out(counts).layout.offsets.tolist() == [0, *accumulate(step.rows)]


@pytest.mark.parametrize("window", [0, 2])
@pytest.mark.parametrize("case", CASES)
def test_tokens_are_emitted_and_their_rows_packed(device, case, window):
    step = Step(device, 3, *case)
    out, rng, width = step.lay_out(), step.rng, step.size + 1
    paths = [
        step.path_to(w[0], rng.randint(0, n)) for w, n in zip(step.work, step.counts, strict=True)
    ]
    drawn = [rng.choices(range(VOCAB), k=len(path)) for path in paths]
    verified = VerifyOutput(
        step.tensor([padded(tokens, width, -1) for tokens in drawn]).int(),
        step.tensor([len(path) for path in paths]).int(),
        step.tensor([padded(path, width, -1) for path in paths]).int(),
        step.tensor([True] * len(paths)),
    )
    shared = [0] * len(paths)
    rows, kept, emitted = [], [], []
    for index, (slot, phase, start, count, backlog) in enumerate(step.work):
        text, own = step.texts[slot], paths[index] if phase == Phase.DECODE else range(count)
        tokens = drawn[index] * (phase != Phase.CHUNK)
        end = start + len(own)
        text[end + 1 - len(tokens) : end + 1] = tokens
        emitted.append(
            [padded(tokens, width, -1), len(tokens), bool(tokens), len(own), end, text[end]]
        )
        shared[slot], first = rng.choice([0, start, max(start - 1, 0)]), sum(step.rows[:index])
        earliest = start - backlog - window
        old = [(cell, first, cell - earliest) for cell in range(max(earliest, shared[slot]), start)]
        new = [(start + j, first + row, -1) for j, row in enumerate(own)]
        rows += [[index, *row, text[row[0] + 1]] for row in old + new]
        kept.append(len(old + new))

    size, shared = len(rows) + PADDING_ROWS, step.tensor(shared)
    with guarded():
        result = emit_tokens(verified, out.layout, out.phases, out.first_positions, step.table)
        inputs = out.phases, out.backlogs, result.kept_rows, verified.path, step.table, shared
        layout, *columns = pack_kept_rows(out.layout, *inputs, window, tuple(kept), size)
    assert [list(one) for one in zip(*(each.tolist() for each in result), strict=True)] == emitted
    assert step.table[:, :-1].tolist() == [text[:-1] for text in step.texts]
    assert torch.stack([layout.requests, layout.cells, *columns], 1).tolist() == padded(rows, size)
    assert layout.offsets.tolist() == [0, *accumulate(kept)]
    assert (layout.last_rows + 1).tolist() == [*accumulate(kept)]
    assert layout.starts.tolist() == [rows[offset][1] for offset in layout.offsets[:-1].tolist()]


def test_drafts_are_cleaned_and_stored_only_by_the_write(device):
    def tensor(values):
        return torch.tensor(values, device=device)

    waiting = DraftTensors(tensor([[-1] * 3] * 3), tensor([[0] * 3] * 3), tensor([[0.0] * 3] * 3))
    drafts = DraftTensors(
        tensor([[5, 7, 8], [6, -1, 9]]).int().T,
        tensor([0, 1]).expand(3, 2),
        tensor([[0.5, torch.nan], [1.0, 1.0], [1.0, 1.0]]).double(),
    )
    inputs = tensor([2, 0, 1]), tensor([1, 3, 0]), tensor([10, 11, 12])
    with guarded():
        cleaned, joined, write = stage_drafts(drafts, *inputs, waiting)
    assert waiting.tokens.max() == -1
    write()
    assert joined.tolist() == [[10, 5, 6], [11, 7, -1], [12, -1, -1]]
    assert cleaned.parents.tolist() == [[0, 1]] * 3
    assert cleaned.survival.tolist() == [[0.5, 0], [1, 0], [0, 0]]
    assert waiting.tokens.tolist() == [[7, -1, -1], [-1, -1, -1], [5, 6, -1]]
    assert waiting.parents[::2].tolist() == [[0, 1, 0]] * 2
    assert waiting.survival.tolist() == [[1, 0, 0], [0, 0, 0], [0.5, 0, 0]]


def launch_step(batch, width, is_tree, size=15):
    def ids(*shape):
        return torch.zeros(shape, dtype=torch.long)

    work, table = ids(batch, 5), ids(batch, 100 + batch)
    waiting = DraftTensors(ids(batch, size), ids(batch, size), ids(batch, size).float())
    counts = split_budget(work, waiting.survival, width, batch) if batch > 1 else None
    sizes = StepSizes(
        (1 + width,) * batch, batch * (1 + width), width, batch * width, is_tree, VOCAB
    )
    out, path = lay_out_rows(work, counts, table, waiting, sizes), ids(batch, 1 + width).int()
    verified = VerifyOutput(path, ids(batch).int(), path, ids(batch).bool())
    emitted = emit_tokens(verified, out.layout, out.phases, out.first_positions, table)
    inputs = out.phases, out.backlogs, emitted.kept_rows, path, table, ids(batch)
    pack_kept_rows(out.layout, *inputs, 0, sizes.row_limits, batch)
    stage_drafts(out.drafts, out.layout.slots, emitted.lengths, emitted.newest, waiting)[2]()


def test_no_batch_or_number_of_drafts_compiles_again():
    check_compiles_once(launch_step, (3, 5, 1), (1, 0, 0), (16, 15, 1), (2, 1, 0))
