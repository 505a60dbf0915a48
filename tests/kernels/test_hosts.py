"""Attention on pools as other engines keep them, and the arguments that their kernels take."""

from dataclasses import replace

import pytest
import torch

from forerun.kernels.attention import AttentionKind, move_path, paged_attention, store_kv
from tests.kernels.launches import guarded
from tests.kernels.paged import Pool, Request, random_parents

KEY_SIZE, PAGE_SIZE = 24, 4
REQUESTS = [Request(9, 6, random_parents(6, seed=0, reach=3)), Request(0, 5), Request(11, 1)]


def stored_as(pool, *order):
    """A copy whose dimensions lie in memory in that order."""
    return torch.empty_permuted(pool.shape, order, dtype=pool.dtype, device=pool.device).copy_(pool)


def paged(pool):
    return pool.unflatten(0, (-1, PAGE_SIZE))


def halves(pool):
    return pool.split(KEY_SIZE, -1)


# Each turns a flat, joined pool into a copy in another form.
FORMS = {
    "flat, apart": lambda pool: tuple(half.clone() for half in halves(pool)),
    "NHD, apart": lambda pool: tuple(half.clone() for half in halves(paged(pool))),
    "NHD, K and V in one page": lambda pool: torch.stack(halves(paged(pool)), 1).unbind(1),
    "HND, apart": lambda pool: tuple(stored_as(half, 0, 2, 1, 3) for half in halves(paged(pool))),
    "HND, joined": lambda pool: stored_as(paged(pool), 0, 2, 1, 3),
    "channels first, unlike each other": lambda pool: (
        stored_as(halves(pool)[0], 2, 1, 0),
        stored_as(halves(pool)[1], 1, 0, 2),
    ),
}


def as_flat(cache):
    joined = cache if isinstance(cache, torch.Tensor) else torch.cat(cache, -1)
    return joined.flatten(0, -3)


def hostile_pool(cell_shape, device, **options):
    """Its int32 page table lists no page beyond a request's cells."""
    pool = Pool(REQUESTS, cell_shape, torch.float32, device, PAGE_SIZE, padding=3, **options)
    table = pool.plan.page_table.int()
    for index, request in enumerate(REQUESTS):
        table[len(REQUESTS) - index, -(-request.end // PAGE_SIZE) :] = 2**30
    pool.plan = replace(pool.plan, page_table=table)
    return pool


def check_pass(pool, form, flatten, key_size, value_channels):
    """Stores rows in a blanked layer, attends to it, and moves a path in it and a second layer."""
    pairs = list(zip(REQUESTS, pool.places, strict=True))
    new = [cell for request, places in pairs for cell in places[request.start :]]
    rows = torch.cat([pool.caches[0, new], torch.full_like(pool.caches[0, :3], torch.nan)])
    blanked = pool.caches[0].clone()
    blanked[new] = torch.nan
    caches, queries = [form(blanked), form(pool.caches[1])], pool.rows(4, key_size)
    path, kind = (
        torch.tensor([[0, 2, 3], [0, -1, -1], [-1] * 3]).to(rows.device),
        AttentionKind(0.2),
    )
    with guarded():
        store_kv(rows[..., :key_size], rows[..., value_channels], caches[0], pool.plan)
        result = paged_attention(queries, caches[0], pool.plan, kind)
        move_path([*caches, caches[0]], pool.plan, path)
    expected = pool.attention(queries, kind, value_channels)
    torch.testing.assert_close(result[:-3].cpu().double(), expected, rtol=0, atol=2e-5)
    moved = pool.caches.clone()
    moved[:, new[1:3]] = pool.caches[:, new[2:4]]
    flat = torch.stack([flatten(cache) for cache in caches])
    torch.testing.assert_close(flat, moved, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", FORMS)
def test_pools_are_used_as_they_are(device, form):
    pool = hostile_pool((2, 2 * KEY_SIZE), device, layers=2, slack=5)
    check_pass(pool, FORMS[form], as_flat, KEY_SIZE, slice(KEY_SIZE, None))


@pytest.mark.parametrize(("key_size", "value_size"), [(40, 32), (40, 16)])
def test_latent_values_are_the_keys_first_channels(device, key_size, value_size):
    def form(flat):
        keys = paged(flat).clone()
        return keys, keys[..., :value_size]

    pool = hostile_pool((1, key_size), device, layers=2)
    check_pass(pool, form, lambda cache: as_flat(cache[0]), key_size, slice(value_size))


def test_a_stack_of_paged_pools_is_moved(device):
    pool = hostile_pool((2, 8), device, layers=4)
    stack, cells = pool.caches.unflatten(1, (-1, PAGE_SIZE)).clone(), pool.places[0][9:]
    move_path(stack, pool.plan, torch.tensor([[0, 4], [0, 1], [0, -1]], device=device))
    pool.caches[:, cells[1]] = pool.caches[:, cells[4]]
    torch.testing.assert_close(stack.flatten(1, 2), pool.caches, rtol=0, atol=0, equal_nan=True)


def test_a_plan_has_what_flash_attention_and_flashinfer_take(native_device):
    pool = hostile_pool((1, 2), native_device, slack=5)
    plan, layout = pool.plan, pool.plan.layout
    pages = [[cell // PAGE_SIZE for cell in places[::PAGE_SIZE]] for places in pool.places]
    expected = {
        (layout, "cu_seqlens_q"): [0, 6, 11, 12],
        (layout, "qo_indptr"): [0, 6, 11, 12],
        (layout, "seqused_k"): [15, 5, 12],
        (layout, "cache_seqlens"): [15, 5, 12],
        (layout, "cu_seqlens_k"): [0, 15, 20, 32],
        (plan, "block_table"): [each + [2**30] * (5 - len(each)) for each in pages],
        (plan, "paged_kv_indptr"): [0, 4, 6, 9],
        (plan, "paged_kv_indices"): [*pages[0], *pages[1], *pages[2], *pages[2][-1:] * 6],
        (plan, "paged_kv_last_page_len"): [3, 1, 4],
    }
    for (owner, name), values in expected.items():
        with guarded():
            tensor = getattr(owner, name)
        assert (tensor.tolist(), tensor.dtype, tensor.is_contiguous()) == (
            values,
            torch.int32,
            True,
        )
        assert getattr(owner, name) is tensor
    new = [*pool.places[0][9:], *pool.places[1], pool.places[2][11]]
    assert plan.slot_mapping.tolist() == [*new, -1, -1, -1]
    assert (layout.max_seqlen_q, plan.max_seqlen_k) == (11, 20)
