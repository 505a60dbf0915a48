"""A tree grown by the kernels, against one grown in plain Python. Scores tie often."""

import random

import pytest
import torch

from forerun.kernels.growth import add_level, extend_mask, plant_tree, prune_tree
from forerun.kernels.ngram import ngram_candidates
from forerun.kernels.step import DraftTensors
from forerun.kernels.tree import best_nodes
from tests.kernels.launches import check_compiles_once, guarded

SUFFIX, TEXTS, SLOTS, ENDS = 3, [[1, 2, 3, 1, 2, 9], [4, 5, 6, 7, 8, 9]], [1, 0], [1, 4]


def plant(device, width):
    inputs = (torch.tensor(each, device=device) for each in (TEXTS, SLOTS, ENDS, [0.0, 0.75]))
    return plant_tree(*inputs, min_temperature=0.5, width=width, suffix_size=SUFFIX)


@pytest.mark.parametrize(("width", "depth", "size"), [(1, 3, 3), (3, 4, 12), (10, 8, 70)])
def test_a_tree_grows_by_its_best_nodes(device, width, depth, size):
    rng, total = random.Random(0), width + (depth - 1) * width**2
    slots, starts = (torch.tensor(each, device=device) for each in (SLOTS, ENDS))
    frontier, lengths, temperatures = plant(device, width)
    assert (lengths.tolist(), temperatures.tolist()) == ([2, 5], [0.75] * width + [0.5] * width)
    candidates = DraftTensors(
        *(slots.new_zeros(2, total, dtype=dtype) for dtype in (torch.long, torch.long, torch.float))
    )
    ancestors, first = slots.new_empty(2, 0, dtype=torch.bool), 0
    # Each request's nodes by number: (score, parent, text). And those expanded, in cache order.
    nodes = [
        [(1.0, None, [-1] * SUFFIX + TEXTS[s][: e + 1])] for s, e in zip(SLOTS, ENDS, strict=True)
    ]
    best, cached = [[0], [0]], [[], []]
    for level in range(depth):
        for tree, numbers in zip(nodes, best, strict=True):
            for number in numbers:
                score, _, text = tree[number]
                shares = sorted(rng.choices([0, 0.25, 0.5, 0.5, 1], k=width))[::-1]
                tree += [(score * share, number, [*text, rng.randrange(99)]) for share in shares]
        children = [tree[first + 1 :] for tree in nodes]
        tokens = torch.tensor(
            [[child[2][-1] for child in each] for each in children], device=device
        )
        scores = torch.tensor([[child[0] for child in each] for each in children], device=device)
        with guarded():
            frontier = add_level(
                candidates, first, frontier, tokens.view(-1, width), scores.view(-1, width)
            )
            layout, positions = extend_mask(slots, starts, ancestors, frontier.sources)
        ancestors, masks = layout.tree.ancestors, []
        for index, tree in enumerate(nodes):
            above = best[index]
            best[index] = sorted(range(first + 1, len(tree)), key=lambda n: -tree[n][0])[:width]
            cached[index] += best[index]
            assert [each[index].tolist() for each in frontier] == [
                best[index],
                [tree[n][2][-1] for n in best[index]],
                [tree[n][0] for n in best[index]],
                [above.index(tree[n][1]) for n in best[index]],
                [tree[n][2][-SUFFIX:] for n in best[index]],
            ]
            masks += [[m in lineage(tree, n) for m in cached[index]] for n in best[index]]
        assert ancestors.tolist() == masks
        assert positions.tolist() == [end + level for end in ENDS for _ in range(width)]
        assert layout.starts.tolist() == [end + level * width for end in ENDS]
        assert layout.offsets.tolist() == [0, width, 2 * width]
        first += len(children[0])

    with guarded():
        drafts = prune_tree(candidates, best_nodes(candidates.survival, size))
    for index, tree in enumerate(nodes):
        kept = sorted(range(len(tree)), key=lambda n: -tree[n][0])[: size + 1]
        assert [each[index].tolist() for each in drafts] == [
            [tree[n][2][-1] if tree[n][0] else -1 for n in kept[1:]],
            [kept.index(tree[n][1]) for n in kept[1:]],
            [tree[n][0] for n in kept[1:]],
        ]


def lineage(tree, number):
    return [number, *lineage(tree, tree[number][1])] if number else []


def test_an_ngram_candidate_is_the_successor_of_the_longest_match(device):
    root, lengths, _ = plant(device, 1)
    texts, slots = torch.tensor(TEXTS, device=device), torch.tensor(SLOTS, device=device)
    tokens, weights = ngram_candidates(texts, slots, lengths, root.suffixes, (0.5, -0.25))
    assert (tokens[1], weights.tolist()) == (3, [0, 0.75])


def launch_growth(batch, depth, width=4):
    slots, texts = torch.zeros(batch, dtype=torch.long), torch.zeros(batch, 99 + depth).long()
    frontier, lengths, _ = plant_tree(
        texts, slots, slots, slots.float(), min_temperature=0.5, width=width, suffix_size=8
    )
    ids = torch.zeros(batch, depth * width**2, dtype=torch.long)
    candidates, children = DraftTensors(ids, ids, ids.float()), ids[:, :width].contiguous()
    ngram_candidates(texts, slots, lengths, frontier.suffixes, (0.5, 0.0))
    frontier = add_level(candidates, depth - 1, frontier, children, children.float())
    extend_mask(slots, slots, ids[:, : (depth - 1) * width].bool(), frontier.sources)
    prune_tree(candidates, ids[:, :depth].contiguous())


def test_no_batch_or_depth_compiles_again():
    check_compiles_once(launch_growth, (3, 3), (1, 1), (16, 16))
