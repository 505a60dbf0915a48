import math

import pytest
import torch

from forerun.kernels.tree import best_nodes, score_children, top_tokens, tree_ancestors
from tests.kernels import sm90
from tests.kernels.launches import capture, check_compiles_once, guarded
from tests.kernels.paged import random_parents


def random_scores(rows, size, seed=0):
    """Rows of three kinds: distinct values, many ties, and the best ones crowded at the end."""
    scores = torch.randn(rows, size, generator=torch.Generator().manual_seed(seed)) * 3
    scores[1::3] = scores[1::3].round().clamp(max=5)
    scores[2::3] = scores[2::3].sort().values - 20
    return scores


def ranked(values, count):
    return sorted(range(len(values)), key=lambda index: (-values[index], index))[:count]


def check_top_tokens(logits, temperatures, count, result=None):
    before = logits.clone()
    with guarded():
        tokens, probabilities = result or top_tokens(logits, temperatures, count)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    assert (tokens.dtype, probabilities.dtype) == (torch.int64, torch.float32)
    for row, temperature in enumerate(temperatures.tolist()):
        values = [value if math.isfinite(value) else -math.inf for value in logits[row].tolist()]
        expected, best = ranked(values, count), max(values)
        weights = [math.exp((x - best) / temperature) if x > -math.inf else 0 for x in values]
        total = math.fsum(weights) or 1
        assert tokens[row].tolist() == expected
        chances = [weights[token] / total for token in expected]
        assert probabilities[row].tolist() == pytest.approx(chances, rel=1e-4, abs=1e-30)


@pytest.mark.parametrize(
    ("size", "count", "dtype"),
    [
        (1, 1, torch.float32),
        (7, 7, torch.float16),
        (257, 33, torch.float32),
        (4099, 1, torch.float16),
        (9001, 33, torch.bfloat16),
        (16_384, 8, torch.bfloat16),
    ],
)
def test_top_tokens_equal_a_sort(device, size, count, dtype):
    logits = random_scores(3, size + 5).to(device, dtype)[:, 2:-3]
    temperatures = torch.tensor([1, 0, 0.3, 0, 2.5], device=device)[::2]
    check_top_tokens(logits, temperatures, count)


@pytest.mark.filterwarnings("ignore:overflow encountered:RuntimeWarning")
@pytest.mark.parametrize("size", [300, 4200])
def test_top_tokens_of_unusable_and_extreme_rows(device, size):
    logits = random_scores(7, size)
    logits[0, ::2], logits[0, 1], logits[0, 5] = math.nan, math.inf, -math.inf
    logits[1] = math.nan
    logits[2, :-2] = -math.inf
    logits[3], logits[3, ::2] = 0.0, -0.0
    logits[4, 7], logits[4, 9] = 3e38, -3e38
    temperatures = torch.tensor([1, 1, 1, 1, 1, 1e-6, 1e-42])
    check_top_tokens(logits.to(device).T.contiguous().T, temperatures.to(device), 4)


@pytest.mark.parametrize(
    ("size", "count"), [(1, 1), (33, 33), (100, 1), (500, 63), (1024, 15), (1030, 15), (2100, 4)]
)
def test_best_nodes_equal_a_sort(device, size, count):
    scores = random_scores(3, size).to(device)
    scores[0, 1::2] = -math.inf
    scores[1] = scores[1].clamp(max=0) * (-1) ** torch.arange(size, device=device)  # signed zeros
    with guarded():
        best = best_nodes(scores.T.contiguous().T, count)
    assert best.dtype == torch.int64
    assert best.tolist() == [ranked(row, count) for row in scores.tolist()]


@pytest.mark.parametrize(("size", "count"), [(4400, 255), (1100, 1100)])
def test_best_nodes_keeps_ties_in_order_over_several_rounds(device, size, count):
    scores = random_scores(2, size)[1:].to(device)
    assert best_nodes(scores, count).tolist() == [ranked(scores[0].tolist(), count)]


def test_best_nodes_of_the_largest_tree(native_device):
    scores = random_scores(3, 32 + 63 * 32 * 33).to(native_device)
    assert best_nodes(scores, 255).tolist() == [ranked(row, 255) for row in scores.tolist()]


def ancestors_of(forests):
    """The expected mask, and the greatest depth."""
    size = len(forests[0])
    expected = torch.eye(size, dtype=torch.bool).repeat(len(forests), 1, 1)
    for mask, parents in zip(expected, forests, strict=True):
        for node, parent in enumerate(parents):
            if parent >= 0:
                mask[node] |= mask[parent]
    return expected, int(expected.sum(-1).max()) - 1


@pytest.mark.parametrize(
    "forests",
    [
        [[-1], [-1]],
        [[-1] * 5],
        [list(range(-1, 32)), random_parents(33, seed=0), [-1] + [0] * 32],
        [list(range(-1, 15))],
        [random_parents(256, seed, reach=40) for seed in range(2)],
        [random_parents(2048, seed=3, reach=2048)],
    ],
    ids=["one", "roots", "mixed", "chain", "256", "2048"],
)
def test_tree_ancestors_follow_the_parents(device, forests):
    expected, depth = ancestors_of(forests)
    parents = torch.tensor(forests, device=device).T.contiguous().T
    with guarded():
        ancestors = tree_ancestors(parents, depth)
    assert ancestors.dtype == torch.bool
    assert torch.equal(ancestors.cpu().view(torch.uint8), expected.view(torch.uint8))


def test_arguments_that_do_not_fit_are_refused():
    scores, ones = torch.zeros(2, 5), torch.ones(2)
    with pytest.raises(ValueError, match="from 1 to 5, got 6"):
        top_tokens(scores, ones, 6)
    with pytest.raises(ValueError, match=r"temperatures must have shape \[2\]"):
        top_tokens(scores, ones[:1], 1)
    with pytest.raises(TypeError, match="temperatures must be"):
        top_tokens(scores, ones.double(), 1)
    with pytest.raises(ValueError, match="from 1 to 5, got 0"):
        best_nodes(scores, 0)
    with pytest.raises(ValueError, match=r"must have shape \[any, any\]"):
        best_nodes(ones, 1)
    with pytest.raises(TypeError, match="scores must be"):
        best_nodes(scores.half(), 1)
    with pytest.raises(ValueError, match="max_depth"):
        tree_ancestors(scores.long(), -1)


@pytest.mark.parametrize(
    ("candidate", "tokens", "chances"),
    [
        (None, [12, 10, 14], [0.5, 0.3, 0.1]),
        ((10, 0.5), [12, 10, 14], [0.25, 0.65, 0.05]),  # a child already
        ((14, 0.5), [12, 10, 14], [0.25, 0.15, 0.55]),
        ((7, 0.5), [12, 10, 7], [0.25, 0.15, 0.5]),  # new, and better than the last
        ((11, 0.05), [12, 10, 14], [0.475, 0.285, 0.095]),  # new, but worse
        ((0, 0.0), [12, 10, 14], [0.5, 0.3, 0.1]),
    ],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_children_are_scored_with_an_ngram_candidate(device, candidate, tokens, chances, is_mapped):
    def twice(values):
        return torch.tensor([values, values], device=device)

    target_ids = torch.arange(10, 15, device=device) if is_mapped else None
    columns = twice([2, 0, 4] if is_mapped else [12, 10, 14])
    arguments = columns, twice([0.5, 0.3, 0.1]), torch.tensor([1, 0.5], device=device), target_ids
    candidates = candidate and tuple(map(twice, candidate))
    with guarded():
        result = score_children(*arguments, candidates)
    assert result[0].tolist() == [tokens, tokens]
    torch.testing.assert_close(result[1], twice(chances) * arguments[2][:, None])
    with pytest.raises(ValueError, match="parent_scores must have shape"):
        score_children(*arguments[:2], arguments[2][:1])


def launch_score_children(rows):
    ids, shares = torch.empty(rows, 4, dtype=torch.long), torch.empty(rows)
    score_children(ids, ids.float(), shares)
    score_children(ids, ids.float(), shares, ids.flatten(), (shares.long(), shares))


def test_any_number_of_nodes_shares_one_compilation():
    check_compiles_once(launch_score_children, (1,), (4,), (512,))


@pytest.mark.gpu
def test_a_captured_level_follows_new_inputs():
    logits, temperatures = torch.zeros(3, 151_936, device="cuda"), torch.ones(3, device="cuda")
    parents = torch.full((1, 40), -1, device="cuda")
    graph, (top, best, ancestors) = capture(
        lambda: (
            top_tokens(logits, temperatures, 8),
            best_nodes(logits, 31),
            tree_ancestors(parents, 39),
        )
    )
    forest = random_parents(40, seed=0)
    logits.copy_(random_scores(*logits.shape))
    temperatures.fill_(0.7)
    parents.copy_(torch.tensor([forest]))
    graph.replay()
    check_top_tokens(logits, temperatures, 8, top)
    assert best.tolist() == [ranked(row, 31) for row in logits.tolist()]
    assert torch.equal(ancestors.cpu(), ancestors_of([forest])[0])


def launch_top_tokens(rows, size, count):
    top_tokens(torch.empty(rows, size, dtype=torch.bfloat16), torch.empty(2, rows)[1], count)


def launch_level(batch, width, candidates, nodes):
    launch_top_tokens(batch * width, 151_936, width)
    best_nodes(torch.empty(batch, candidates), nodes)
    tree_ancestors(torch.empty(batch, nodes, dtype=torch.long), width)


@pytest.mark.parametrize("size", [16_384, 151_936, 262_144])
def test_top_tokens_compiles_to_wide_loads(size):
    summary, _ = sm90.check(launch_top_tokens, 4, size, 8)
    assert "ld.global.v4" in summary.ptx
    assert "ld.global.b16" not in summary.ptx


def test_batch_and_tree_sizes_share_one_compilation():
    shapes = [(1, 33, 32 + 63 * 32 * 33, 255), (1, 1, 1, 1), (3, 4, 100, 15), (16, 16, 4096, 32)]
    check_compiles_once(launch_level, *shapes)
