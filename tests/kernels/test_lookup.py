import random

import pytest
import torch

from forerun.kernels.lookup import (
    ScoredRows,
    grow_ngram_tree,
    likeliest_tokens,
    pool_shape,
    recycle,
    torch_backend,
)
from forerun.kernels.lookup.pool import KEY, MASSES, STAMP, TOTAL
from tests.kernels import lookup_oracle as oracle
from tests.kernels.launches import capture, check_compiles_once, guarded

SLOTS = [2, 0, 3]


def random_step(rng, texts, alphabet, num_drafts):
    """`ScoredRows` as lists, and each request's rows for the oracle. It extends the texts."""
    columns, seen = [[] for _ in ScoredRows._fields], []
    tokens, probabilities, *per_request = columns
    for text in texts:
        count = rng.choice([num_drafts, rng.randint(0, num_drafts)])
        drafts = rng.choices(range(alphabet), k=count) + [-1] * (num_drafts - count)
        parents = [rng.randint(max(0, row - 2), row) for row in range(num_drafts)]
        path = [rng.randint(0, count)]
        while path[0]:
            path.insert(0, parents[path[0] - 1])
        length, offset, rows = len(path) * (rng.random() < 0.9), len(tokens), []
        routes = oracle.paths(drafts[:count], parents[:count])
        for row, route in enumerate(routes):
            scale = rng.random() < 0.9  # as after a NaN
            tokens.append(rng.sample(range(max(alphabet, 12)), 8))
            probabilities.append([scale * rng.randint(32, 64) / 2 ** (7 + i) for i in range(8)])
            if scale and length:
                predicted = dict(zip(tokens[-1], probabilities[-1], strict=True))
                rows.append((text + route, predicted, row in path, len(text)))
        text += [*routes[path[-1]], rng.randrange(alphabet)] if length else []
        path += [-1] * (num_drafts + 1 - len(path))
        for column, value in zip(per_request, (offset, drafts, parents, path, length), strict=True):
            column.append(value)
        seen.append(rows)
    return columns, seen


def request_tensors(texts, device):
    """Strided views, with stale tokens after each text."""
    history = torch.ones(4, max(map(len, texts)) + 3, dtype=torch.long)
    for slot, text in zip(SLOTS, texts, strict=False):
        history[slot, : len(text)] = torch.tensor(text)
    pairs = [(slot, len(text) - 1) for slot, text in zip(SLOTS, texts, strict=False)]
    return history.to(device)[:, :-1], *torch.tensor(pairs, device=device).T


def entries_of(pool, buckets):
    return {
        divmod(place - 1 + buckets, buckets) if place else (0, 0): [
            entry[KEY],
            {token: mass for token, mass in zip(entry, entry[MASSES:TOTAL], strict=False) if mass},
            entry[TOTAL],
            entry[STAMP],
        ]
        for place, entry in enumerate(pool[:-1].tolist())
        if entry[STAMP]
    }


def check_trees(pools, references, texts, **shape):
    with guarded():
        trees = grow_ngram_tree(pools, *request_tensors(texts, pools.device), **shape)
    expected = [oracle.grow(*pair, **shape) for pair in zip(references, texts, strict=True)]
    # The back ends agree even on padding, so they can be compared whole.
    twins = torch_backend.grow_ngram_tree(pools.cpu(), *request_tensors(texts, "cpu"), **shape)
    assert [each.tolist() for each in trees] == [each.tolist() for each in twins]
    assert [oracle.drafts_of(*each) for each in zip(*trees, strict=True)] == expected
    return expected


@pytest.mark.parametrize(
    ("is_public", "alphabet", "buckets", "num_drafts", "shape"),
    [
        (False, 4, 16, 4, (4, 3, 9, 3)),
        (True, 6, 7, 3, (3, 1, 3, 1)),
        (True, 12, 64, 0, (4, 20, 70, 8)),
    ],
)
def test_steps_equal_the_oracle(device, is_public, alphabet, buckets, num_drafts, shape):
    rng = random.Random(alphabet)
    texts = [rng.choices(range(alphabet), k=length) for length in (1, 2, 40)]
    pools = torch.zeros(1 if is_public else 4, *pool_shape(buckets), dtype=torch.int32).to(device)
    references = [oracle.Pool(buckets)] * 3 if is_public else [oracle.Pool(buckets) for _ in texts]
    for step in range(3):
        columns, seen = random_step(rng, texts, alphabet, num_drafts)
        tensors = (torch.tensor(column, device=device) for column in columns)
        rows = ScoredRows(*(each if each.numel() else each.long() for each in tensors))
        twin, on_cpu = pools.to("cpu", copy=True), ScoredRows(*(each.cpu() for each in rows))
        torch_backend.recycle(twin, *request_tensors(texts, "cpu"), on_cpu)
        for _ in range(1 + (step == 2)):  # a repeat changes nothing
            with guarded():
                recycle(pools, *request_tensors(texts, device), rows)
        assert torch.equal(pools.cpu(), twin)
        seen = [[row for each in seen for row in each]] if is_public else seen
        for reference, each, slot in zip(references, seen, SLOTS, strict=False):
            reference.learn(each)
            assert entries_of(pools[0 if is_public else slot], buckets) == reference.entries
    assert is_public or not pools[1].any()
    names = ("depth", "width", "size", "longest_match")
    assert all(check_trees(pools, references, texts, **dict(zip(names, shape, strict=True))))


def test_likeliest_tokens(device):
    logits = torch.randperm(3000, generator=torch.Generator().manual_seed(0)).view(5, 600) // 40 / 4
    logits[3, 3:], logits[4] = -torch.inf, torch.nan
    with guarded():
        tokens, probabilities = likeliest_tokens(logits.to(device))
    best = logits[:4].sort(descending=True, stable=True)
    assert tokens[:3].tolist() == best.indices[:3, :8].tolist()
    torch.testing.assert_close(probabilities[:4].cpu(), best.values[:, :8].softmax(1))
    assert not probabilities[4].any()


def text_tree(device, text, **shape):
    pools = torch.zeros(4, *pool_shape(4), dtype=torch.int32, device=device)
    [tree] = check_trees(pools, [oracle.Pool(4)], [text], **{"longest_match": 8} | shape)
    return [path for path, _ in tree]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([5], []),
        ([5, 6, 7], []),
        ([1, 2, 9, 2, 8, 1, 2], [[9], [8]]),  # longer is likelier
        ([2, 8, 2, 8, 2, 9, 3, 2], [[8], [9]]),  # and so is more often
    ],
)
def test_which_matches_win(device, text, expected):
    assert text_tree(device, text, depth=1, width=2, size=2) == expected


def test_a_repetition_goes_on_past_the_end_of_the_text(device):
    tree = text_tree(device, [3, 4] * 40, depth=5, width=1, size=5, longest_match=64)
    assert tree[-1] == [3, 4, 3, 4, 3]


def test_matches_across_tiles_of_a_long_text(device):
    text = list(range(10, 4300))
    text[2041:2047], text[4088:4094] = [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 7]
    tree = text_tree(device, [*text, 1, 2, 3], depth=3, width=2, size=4)
    assert sorted(tree) == [[4], [4, 5], [4, 5, 6], [4, 5, 7]]


def test_arguments_that_do_not_fit_are_refused():
    pools = torch.zeros(4, *pool_shape(4), dtype=torch.int32)
    requests, shape = request_tensors([[1]], "cpu"), {"depth": 2, "width": 2, "longest_match": 1}
    with pytest.raises(ValueError, match="size must be from 1 to 4"):
        grow_ngram_tree(pools, *requests, size=5, **shape)
    with pytest.raises(ValueError, match="one pool for each slot"):
        grow_ngram_tree(pools[:2], *requests, size=4, **shape)


@pytest.mark.gpu
def test_a_captured_tree_follows_a_growing_text():
    text = random.Random(0).choices(range(4), k=3000)
    history, slots, ends = request_tensors([text], "cuda")
    pools = torch.zeros(4, *pool_shape(4), dtype=torch.int32, device="cuda")
    shape = {"depth": 4, "width": 4, "size": 9, "longest_match": 8}
    graph, tree = capture(lambda: grow_ngram_tree(pools, history, slots, ends, **shape))
    for length in (30, 1025, 3000):
        ends.fill_(length - 1)
        graph.replay()
        expected = oracle.grow(oracle.Pool(4), text[:length], **shape)
        assert oracle.drafts_of(*(each[0] for each in tree)) == expected


def launch_step(width, batch, length, num_drafts, depth):
    def longs(*shape):
        return torch.empty(shape, dtype=torch.long)

    slots, ends, offsets, lengths = longs(4, batch)
    requests = torch.empty(2, *pool_shape(64), dtype=torch.int32), longs(2, length), slots, ends
    drafts, path = longs(batch, num_drafts), longs(batch, num_drafts + 1).int()
    recycle(
        *requests,
        ScoredRows(longs(9, 8), torch.empty(9, 8), offsets, drafts, drafts, path, lengths),
    )
    grow_ngram_tree(*requests, depth=depth, width=width, size=depth, longest_match=depth)


@pytest.mark.parametrize("width", [1, 6, 32])
def test_batch_sizes_lengths_and_depths_share_one_compilation(width):
    shapes = [(1, 1, 0, 1), (3, 1001, 15, 7), (16, 16_384, 16, 16), (129, 131_072, 1, 2)]
    check_compiles_once(launch_step, *((width, *shape) for shape in shapes))
