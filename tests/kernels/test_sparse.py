"""The sparse kernels, against plain loops in float64, on shuffled pages that are full of NaN."""

import pytest
import torch

from forerun.kernels.attention import PagedPlan
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.sparse import Selection, best_entries, entry_spacing, launch, sparse_attention
from tests.kernels import sm90
from tests.kernels.launches import check_compiles_once, guarded

PAGE_SIZE, PAGES = 16, 20
STARTS, ROWS, SLOTS = [0, 290], [2, 4], [1, 0]
# The second request's rows are a root, its two children, and a child of the second.
ANCESTORS = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("ratio", "count", "is_tree"), [(1, 9, False), (1, 293, True), (4, 5, False), (32, 4, False)]
)
def test_best_entries_are_the_best_that_a_row_may_see(ratio, count, is_tree, device, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(launch, "MAX_SCORES", 4 * 304 // ratio)
    table, spacing = torch.randperm(2 * PAGES).view(2, -1), entry_spacing(ratio, PAGE_SIZE)
    queries, weights = torch.randn(7, 20, 12), torch.randn(7, 20)
    keys, expected = torch.full((2 * PAGES * PAGE_SIZE // spacing, 15), torch.nan), []
    for slot, start, rows in zip(SLOTS, STARTS, ROWS, strict=True):
        places = {
            cell: int(table[slot, cell // PAGE_SIZE] * PAGE_SIZE + cell % PAGE_SIZE) // spacing
            for cell in range(ratio - 1, start + rows, ratio)
        }
        keys[list(places.values())] = torch.randn(len(places), 15)
        for index in range(rows):
            row = len(expected)
            scores = {
                place: weights[row].double() @ (queries[row] @ keys[place, 3:]).relu().double()
                for cell, place in places.items()
                if cell < start
                or (cell <= start + index and (not is_tree or ANCESTORS[row][cell - start]))
            }
            expected.append(set(sorted(scores, key=scores.get, reverse=True)[:count]))

    slots, offsets, starts = (
        torch.tensor(each, device=device) for each in (SLOTS, [0, 2, 6], STARTS)
    )
    ancestors = torch.tensor([*ANCESTORS, [0] * 4], device=device).bool()
    layout = RowLayout(
        slots, offsets, starts, (3, 4), 7, TreeMask(starts, ancestors) if is_tree else None
    )
    plan = PagedPlan(layout, table.to(device), PAGE_SIZE, (16, 304))
    inputs = queries.to(device), weights.to(device), keys.to(device)[:, 3:]
    with guarded():
        places, counts = best_entries(*inputs, plan, count, ratio)
    assert [set(places[row, : counts[row]].tolist()) for row in range(6)] == expected


@pytest.mark.parametrize(
    ("heads", "size", "value_size", "widths", "has_sinks"),
    [(20, 20, 12, [150], False), (3, 16, 16, [6, 0, 40], True)],
)
def test_attention_is_one_softmax_over_the_selections(
    heads, size, value_size, widths, has_sinks, device
):
    torch.manual_seed(0)
    queries, sinks, sources = torch.randn(3, heads, size), torch.randn(heads), []
    for width in widths:
        pool = torch.randn(200, size + 4)[:, :size]
        counts = torch.tensor([width, 0, width // 5])
        places = torch.randint(1, 200, (3, width))
        pool[0], places[torch.arange(width) >= counts[:, None]] = torch.nan, 1 << 40
        sources.append((pool, places, counts))
    expected = []
    for row in range(3):
        keys = torch.cat([pool[places[row, : counts[row]]] for pool, places, counts in sources])
        scores = queries[row].double() @ keys.double().T * 0.3
        scores = torch.cat([scores, sinks[:, None]], dim=1) if has_sinks else scores
        expected.append(scores.softmax(1)[:, : len(keys)] @ keys[:, :value_size].double())

    sources = [
        (pool.to(device), Selection(*(t.to(device) for t in rest))) for pool, *rest in sources
    ]
    queries, sinks = queries.to(device), sinks.to(device) if has_sinks else None
    with guarded():
        attended = sparse_attention(queries, sources, value_size, 0.3, sinks)
    torch.testing.assert_close(attended.cpu().double(), torch.stack(expected), atol=1e-5, rtol=0)


# Heads, the size of a key, its indexer's heads and its ratio. Values are 512 wide.
MODELS = {
    "deepseek-v3.2": (128, 576, 64, 1),
    "glm-5": (64, 576, 32, 1),
    "deepseek-v4": (64, 512, 64, 4),
}


def launch_layer(model, batch=1, rows=1, cells=4096, dtype=torch.bfloat16):
    heads, size, index_heads, ratio = MODELS[model]
    slots, starts = torch.zeros(2, batch, dtype=torch.long)
    table = torch.zeros(2, cells // 16, dtype=torch.int32)
    plan = PagedPlan(RowLayout.uniform(slots, starts, rows), table, 16, (cells,) * batch)
    pool, index = (
        torch.empty(*shape, dtype=dtype)
        for shape in [(32, size + 128), (batch * rows, index_heads, 128)]
    )
    selection = best_entries(index, index[..., 0], pool[:, size:], plan, 512, ratio)
    sinks = torch.zeros(heads) if ratio > 1 else None
    queries = torch.empty(batch * rows, heads, size, dtype=dtype)
    sparse_attention(queries, [(pool[:, :size], selection)], 512, 0.1, sinks)


def launch_all():
    for model in MODELS:
        launch_layer(model)
    launch_layer("deepseek-v3.2", dtype=torch.float32)


def test_a_layer_of_deepseek_v32_fits_an_l4_and_compiles_once():
    launches = sm90.compile_launches(launch_layer, "deepseek-v3.2", arch=89)
    assert len(launches) == 3
    for each in launches:
        assert each.shared_bytes <= sm90.LIMITS[89].shared_bytes, each
        assert not each.spilled_bytes, each
    shapes = [(1, 1, 4096), (16, 4, 4112), (3, 1, 8192)]
    check_compiles_once(launch_layer, *(("deepseek-v3.2", *shape) for shape in shapes))
