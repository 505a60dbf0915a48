import random
import re
from dataclasses import replace

import pytest
import torch

from forerun.kernels import backend, devices
from forerun.kernels.attention import (
    AttentionKind,
    PagedPlan,
    dense,
    move_path,
    paged_attention,
    store_kv,
)
from forerun.kernels.attention.pools import Pools
from forerun.kernels.layout import RowLayout, TreeMask
from tests.kernels import sm90
from tests.kernels.launches import capture, check_compiles_once, guarded
from tests.kernels.paged import Pool, Request, make_layout, random_parents

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
MIXED = [Request(0, 21), Request(70, 1), Request(0, 1), Request(33, 4), Request(63, 2)]
TREES = [
    Request(61, 12, random_parents(12, seed=0, reach=3)),
    Request(5, 7),  # a prompt's chunk beside them
    Request(40, 4, random_parents(20, seed=1, reach=4)),  # a drafter's fifth level
    Request(0, 3, (-1, 0, 0)),
]


@pytest.fixture(autouse=True)
def _interpret_bfloat16_products(request, monkeypatch):
    """Triton's interpreter keeps bfloat16 as integers, and its `dot` multiplies those."""
    if (
        "device" not in request.fixturenames
        or request.node.callspec.params["device"] != "interpreter"
    ):
        return
    tl = pytest.importorskip("triton.language")
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened_dot(builder, left, right, *rest):
        left, right = (builder.cast_impl(each, tl.float32) for each in (left, right))
        return dot(builder, left, right, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened_dot)


def check_attention(pool, heads=4, key_size=16, **options):
    queries, kind = pool.rows(heads, key_size), AttentionKind(key_size**-0.5, **options)
    expected = pool.attention(queries, kind)
    with guarded():
        result = paged_attention(queries, pool.caches[0], pool.plan, kind)
    assert result.dtype == queries.dtype
    assert len(result) == len(queries)
    assert result.isfinite().all()
    real = result[: len(expected)].cpu().double()
    torch.testing.assert_close(real, expected, rtol=0, atol=TOLERANCES[queries.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 19, "softcap": 1.5}, {"causal": False}, {"causal": False, "window": 3}],
    ids=str,
)
def test_prompts_and_decodes_in_one_batch(device, dtype, options):
    check_attention(Pool(MIXED, (2, 32), dtype, device, padding=3, slack=2), **options)


def test_an_anchored_window_counts_from_the_first_row(device):
    pool = Pool(MIXED, (1, 32), torch.float32, device, padding=1)
    for causal in (True, False):
        check_attention(pool, heads=2, window=3, causal=causal, anchored=True)


@pytest.mark.parametrize("requests", [MIXED, [Request(700, 2)]], ids=["mixed", "split"])
def test_sinks_take_their_share_once(device, requests):
    sinks = torch.tensor([-2.0, 0.5, 3.0, 7.0], device=device)
    check_attention(Pool(requests, (2, 32), torch.float32, device), sinks=sinks)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "page_size"),
    [(9, 3, 64, 64, 16), (2, 2, 192, 128, 4), (7, 1, 24, 40, 5), (1, 1, 6, 3, 1)],
)
def test_head_shapes(device, heads, kv_heads, key_size, value_size, page_size):
    requests, cell = [Request(130, 1), Request(3, 11)], (kv_heads, key_size + value_size)
    check_attention(Pool(requests, cell, torch.float16, device, page_size), heads, key_size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_prompt_of_many_tiles(device, dtype):
    check_attention(Pool([Request(70, 90)], (1, 32), dtype, device), heads=3, window=100)


@pytest.mark.parametrize("options", [{}, {"window": 300}], ids=str)
def test_long_and_short_requests_share_a_split_launch(device, options):
    requests = [Request(700, 2), Request(0, 1), Request(127, 3, (-1, 0, 0))]
    check_attention(Pool(requests, (2, 32), torch.float32, device, padding=2), **options)


@pytest.mark.parametrize("window", [None, 150])
def test_prompt_chunks_between_decoding_requests(device, window):
    requests = [Request(300, 3, (-1, 0, 0)), Request(600, 70), Request(9, 1), Request(2, 62)]
    # The last request's limit is a prompt's, but its rows are few enough to go with the decodes.
    pool = Pool(requests, (1, 32), torch.float16, device, padding=5)
    limits = (62, 70, 1, 200)
    pool.plan = replace(pool.plan, layout=replace(pool.plan.layout, row_limits=limits))
    check_attention(pool, window=window)


def scheduled_jobs(requests, monkeypatch):
    """For each launch at Qwen3-8B's heads: its tile, and each real job's (rows, cells)."""
    pytest.importorskip("triton")
    from forerun.kernels.attention.triton_backend import _schedules

    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(devices, "limits", lambda device: devices.H100)
    layout = make_layout(requests, device)
    limits = (max(request.end for request in requests),) * len(requests)
    plan = PagedPlan(layout, torch.empty(1, 1), 16, limits)
    queries, pool = (torch.empty(1, heads, 256, dtype=torch.bfloat16) for heads in (32, 8))
    return [
        (config.tile, [(job[4], (job[6] + job[4]) // job[0]) for job in jobs.tolist() if job[0]])
        for config, jobs, _ in _schedules(queries[..., :128], Pools.of(pool, 128, 16), plan, None)
    ]


def test_one_long_request_is_spread_over_the_gpu_in_any_batch(monkeypatch):
    [(_, alone)] = scheduled_jobs([Request(32_767, 1)], monkeypatch)
    assert len(alone) * 8 >= 132
    [(_, jobs)] = scheduled_jobs([Request(255, 1)] * 63 + [Request(32_767, 1)], monkeypatch)
    assert jobs == [(1, 1024)] * 32 + [(1, 256)] * 63


def test_a_prompt_chunk_leaves_decoding_requests_their_short_tiles(monkeypatch):
    requests = [Request(9, 1), Request(0, 96), Request(19, 1)]
    assert scheduled_jobs(requests, monkeypatch) == [
        (16, [(1, 10), (1, 20)]),
        (128, [(96, 96)] * 3),
    ]


def test_a_batch_of_hundreds(device):
    requests = [Request(index % 7, 1 + index % 2) for index in range(131)]
    check_attention(Pool(requests, (1, 32), torch.float32, device), heads=1)


def test_padding_that_outnumbers_the_rows(device):
    check_attention(Pool([Request(5, 1)], (2, 32), torch.float32, device, padding=40))


@pytest.mark.parametrize("causal", [True, False])
def test_trees_under_each_window_of_one_plan(device, causal):
    pool = Pool(TREES, (1, 32), torch.float32, device, padding=2, slack=1)
    for window in (None, 1, 3, 9, 50):
        check_attention(pool, heads=2, window=window, causal=causal)


@pytest.mark.parametrize("window", [None, 40])
def test_a_tree_of_256_nodes(device, window):
    requests = [Request(63, 256, random_parents(256, seed=2))]
    check_attention(Pool(requests, (1, 32), torch.float16, device), heads=1, window=window)


def test_scores_far_from_zero(device):
    pool = Pool([Request(200, 2)], (1, 32), torch.float32, device)
    queries, kind = pool.rows(2, 16), AttentionKind(scale=100.0)
    result = paged_attention(queries, pool.caches[0], pool.plan, kind).cpu().double()
    torch.testing.assert_close(result, pool.attention(queries, kind), rtol=0, atol=1e-3)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(
    "requests",
    [
        [Request(1100, 1)],
        [Request(700, 12, random_parents(12, seed=0)), Request(690, 3), Request(5, 2)],
        [Request(300, 70)],
    ],
    ids=["decode", "tree", "prompt"],
)
def test_products_keep_large_scores_as_exact_as_attention_does(monkeypatch, requests, window):
    """Rounding these scores to bfloat16 would give five times the error."""
    monkeypatch.setattr(dense, "HAS_QUICKER_PRODUCTS", True)
    monkeypatch.setattr(dense, "BLOCK_SCORES", 1 << 16)
    monkeypatch.setattr(dense, "MIN_BLOCK_ROWS", 32)
    monkeypatch.setattr(dense.F, "scaled_dot_product_attention", None)
    monkeypatch.setattr(dense, "MIN_PRODUCT_WORK", 0)
    pool = Pool(requests, (2, 64 + 48), torch.bfloat16, "cpu", padding=2, slack=1)
    pool.caches[..., 0] = pool.caches[..., 0] * 0 + 16
    queries, kind = pool.rows(6, 64), AttentionKind(scale=0.3, window=window)
    queries[..., 0] = 8
    expected = pool.attention(queries, kind)
    result = paged_attention(queries, pool.caches[0], pool.plan, kind)
    assert result.isfinite().all()
    assert (result[: len(expected)] - expected).norm() < 0.006 * expected.norm()


def test_cells_behind_the_window_are_not_read(device):
    pool = Pool([Request(500, 3)], (1, 32), torch.float32, device)
    pool.caches[:, pool.places[0][: 501 - 300]] = torch.nan
    if backend.uses_triton(pool.caches):  # it doesn't need a true limit either
        pool.plan = replace(pool.plan, cell_limits=(130,))
    check_attention(pool, window=300)


@pytest.mark.parametrize(("kv_heads", "key_size", "value_size"), [(3, 24, 40), (8, 192, 128)])
def test_store_kv_writes_the_new_rows_and_nothing_else(device, kv_heads, key_size, value_size):
    pool = Pool(MIXED, (kv_heads, key_size + value_size), torch.bfloat16, device, padding=3)
    keys, values = pool.rows(kv_heads, key_size), pool.rows(kv_heads, 2 * value_size)[..., ::2]
    cache, expected = pool.caches[0], pool.caches[0].clone()
    cells = [
        cell
        for each, places in zip(MIXED, pool.places, strict=True)
        for cell in places[each.start :]
    ]
    expected[cells] = torch.cat([keys, values], dim=-1)[: len(cells)]
    with guarded():
        store_kv(keys, values, cache, pool.plan)
    torch.testing.assert_close(cache, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cell_shape", [(3, 10), (5, 256)])
def test_move_path_closes_the_gaps_in_every_layer(device, cell_shape):
    paths = [
        [0, *range(2, 22)],  # each target is the source before it
        [0, *sorted(random.Random(0).sample(range(1, 40), 11))],
        [0, 1, 2],
        [0],
        [],
    ]
    requests = [Request(start, 40) for start in (13, 31, 0, 16, 5)]
    pool = Pool(requests, cell_shape, torch.float16, device, layers=3)
    caches, expected = pool.caches, pool.caches.clone()
    for request, places, path in zip(requests, pool.places, paths, strict=True):
        for index, row in enumerate(path):
            expected[:, places[request.start + index]] = caches[:, places[request.start + row]]
    padded = torch.tensor([path + [-1] * (23 - len(path)) for path in paths], device=device)
    with guarded():
        move_path(caches, pool.plan, padded.T.contiguous().T)
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)


def test_cells_beyond_two_billion_elements(device):
    pool = Pool([Request(20, 3)], (1, 32), torch.float16, device)
    rows, kind, path = pool.rows(1, 16), AttentionKind(0.25), torch.tensor([[0, 2]], device=device)
    # On the CPU, the pages of memory that are never touched cost nothing.
    far_caches = pool.caches.new_empty(1, 2**26 + pool.caches.shape[1], 1, 32)
    far_caches[:, 2**26 :] = pool.caches
    far_plan = replace(pool.plan, page_table=(pool.plan.page_table + 2**22).int(), shared={})
    results = []
    for caches, plan in [(pool.caches, pool.plan), (far_caches, far_plan)]:
        store_kv(rows, -rows, caches[0], plan)
        move_path(caches, plan, path)
        results.append(paged_attention(rows, caches[0], plan, kind))
    assert torch.equal(*results)


def test_arguments_that_do_not_fit_are_refused():
    pool = Pool(MIXED, (2, 32), torch.float32, "cpu")
    cache, plan, kind, rows = pool.caches[0], pool.plan, AttentionKind(1.0), pool.rows(2, 16)
    with pytest.raises(ValueError, match=r"values must have shape \[29, 2, 16\]"):
        store_kv(rows, rows[..., :8], cache, plan)
    with pytest.raises(ValueError, match=r"values must have shape \[29,"):
        store_kv(rows, rows[1:], cache, plan)
    with pytest.raises(ValueError, match="2 KV heads can't serve 3"):
        paged_attention(pool.rows(3, 16), cache, plan, kind)
    with pytest.raises(TypeError, match="queries must be torch"):
        paged_attention(rows.half(), cache, plan, kind)
    with pytest.raises(ValueError, match="leave no values"):
        paged_attention(rows, cache[..., :16], plan, kind)
    with pytest.raises(ValueError, match="keys must have shape"):
        paged_attention(rows, (cache, cache.clone()), plan, kind)
    with pytest.raises(ValueError, match=r"paged pool must have shape \[any, 16, any, any\]"):
        paged_attention(rows, cache.unflatten(0, (-1, 16)).transpose(1, 2), plan, kind)
    with pytest.raises(ValueError, match=r"path must have shape \[5,"):
        move_path(pool.caches, plan, torch.zeros(4, 2, dtype=torch.long))
    with pytest.raises(ValueError, match="contiguous rows"):
        replace(plan, page_table=plan.page_table[:, ::2])
    with pytest.raises(ValueError, match="1 cell limits for 5"):
        replace(plan, cell_limits=(80,))
    with pytest.raises(ValueError, match="window"):
        AttentionKind(1.0, window=0)
    with pytest.raises(ValueError, match="softcap"):
        AttentionKind(1.0, softcap=0.0)


@pytest.mark.parametrize(
    ("dtype", "size", "error", "message"),
    [(torch.float64, 16, TypeError, "got torch.float64"), (torch.float32, 640, ValueError, "640")],
)
def test_triton_names_what_it_cannot_attend(monkeypatch, dtype, size, error, message):
    pytest.importorskip("triton")
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    pool = Pool([Request(0, 1)], (1, 2 * size), dtype, "cpu")
    with pytest.raises(error, match=message):
        paged_attention(pool.rows(1, size), pool.caches[0], pool.plan, AttentionKind(1.0))


@pytest.mark.gpu
def test_a_captured_pass_follows_new_lengths_and_trees():
    def pool(*specs):
        requests = [Request(start, rows, random_parents(8, seed=start)) for start, rows in specs]
        padding = 16 - sum(rows for _, rows in specs)
        return Pool(requests, (2, 128), torch.bfloat16, "cuda", padding=padding)

    def tensors(plan):
        layout = plan.layout
        return layout.offsets, layout.starts, layout.tree.starts, layout.tree.ancestors

    first, second = pool((900, 8), (20, 8)), pool((11, 3), (903, 5))
    queries, rows, kind = first.rows(8, 64), first.rows(2, 64), AttentionKind(0.125, window=600)
    path = torch.tensor([[0, 2, -1], [0, 3, 4]], device="cuda")

    def step(caches, plan):
        plan = replace(plan, layout=replace(plan.layout), shared={})
        store_kv(rows, -rows, caches[0], plan)
        result = paged_attention(queries, caches[0], plan, kind)
        move_path(caches, plan, path)
        return result

    graph, result = capture(lambda: step(first.caches, first.plan))
    for static, new in zip(tensors(first.plan), tensors(second.plan), strict=True):
        static.copy_(new)
    first.caches.copy_(second.caches)
    graph.replay()
    torch.testing.assert_close(result, step(second.caches, second.plan), rtol=0, atol=2e-2)
    torch.testing.assert_close(first.caches, second.caches, rtol=0, atol=0, equal_nan=True)


# Heads, KV heads, Dk, Dv, and the options of the layers.
MODELS = {
    "qwen3-8b": (32, 8, 128, 128, {}),
    "smollm2-135m": (9, 3, 64, 64, {}),
    "gemma2-9b": (16, 8, 256, 256, {"window": 4096, "softcap": 50.0}),
    "mimo-v2-flash": (64, 8, 192, 128, {"window": 128, "sinks": torch.zeros(64)}),
    "mla": (16, 16, 192, 128, {}),
    "latent-mla": (16, 1, 576, 512, {}),
}


def launch_pass(model, batch, rows, cells, nodes=0, dtype=torch.bfloat16):
    heads, kv_heads, key_size, value_size, options = MODELS[model]
    slots, starts, tree_starts = torch.zeros(3, batch, dtype=torch.long)
    tree = TreeMask(tree_starts, torch.empty(batch * rows, nodes, dtype=torch.bool))
    layout = RowLayout.uniform(slots, starts, rows, tree if nodes else None)
    plan = PagedPlan(layout, torch.empty(2, cells // 16, dtype=torch.long), 16, (cells,) * batch)
    caches = torch.empty(2, 32, kv_heads, key_size + value_size, dtype=dtype)
    queries, keys, values = (
        torch.empty(count, batch * rows, size, dtype=dtype).transpose(0, 1)
        for count, size in [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    )
    if model == "latent-mla":
        caches = [(pool, pool[..., :value_size]) for pool in caches[..., :key_size].contiguous()]
    store_kv(keys, values, caches[0], plan)
    paged_attention(queries, caches[0], plan, AttentionKind(0.1, **options))
    move_path(caches, plan, torch.empty(batch, rows, dtype=torch.long))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("rows", "nodes"), [(1, 0), (32, 32), (512, 16)])
def test_real_models_compile_to_wide_pipelined_loads(model, rows, nodes):
    launches = {each.name: each for each in sm90.check(launch_pass, model, 1, rows, 1024, nodes)}
    attention = launches["paged_attention_kernel"]
    assert "cp.async.cg" in attention.ptx
    assert ("wgmma" if rows > 1 and model != "latent-mla" else "mma.sync") in attention.ptx
    for name in ("store_kv_kernel", "move_path_kernel"):
        assert "st.global.v4" in launches[name].ptx
    # The interpreter shows no races, so look for the barrier between a move's loads and stores.
    assert re.search(
        r"ld\.global\.v4.*\bbar(rier)?\.sync.*st\.global",
        launches["move_path_kernel"].ptx,
        re.DOTALL,
    )


@pytest.mark.parametrize("model", ["smollm2-135m", "gemma2-9b"])
def test_float32_compiles_to_true_float32(model):
    launches = sm90.compile_launches(launch_pass, model, 1, 16, 1024, 16, torch.float32)
    assert {"tf32" in launch.ptx for launch in launches} == {False}
    assert max(launch.spilled_bytes for launch in launches) <= 16


def test_batch_sizes_and_lengths_share_one_compilation():
    shapes = [
        (1, 32, 1024, 32),
        (3, 5, 16, 5),
        (16, 16, 16_384, 64),
        (129, 31, 272, 1),
        (2, 8, 64, 0),
    ]
    check_compiles_once(launch_pass, *[("qwen3-8b", *shape) for shape in shapes])
