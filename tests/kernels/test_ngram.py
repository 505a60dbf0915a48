import random

import pytest
import torch

from forerun.kernels.ngram import ngram_lookup
from tests.kernels.launches import capture, check_compiles_once, guarded


def search(tokens, suffix):
    """Tries each end of the suffix, longest first, at each place, latest first."""
    for size in range(len(suffix), 0, -1):
        if -1 not in suffix[-size:]:
            for successor in range(len(tokens) - 1, size - 1, -1):
                if tokens[successor - size : successor] == suffix[-size:]:
                    return [size, successor]
    return [0, 0]


def lookup(device, history, slots, lengths, suffixes):
    """[B][S] of (matched, successor), from arguments that are all strided views."""
    table = torch.tensor([[*row, 0] for row in history], device=device)[:, :-1]
    columns = torch.tensor([*zip(slots, lengths, strict=True)], device=device)
    suffixes = torch.tensor(suffixes, device=device).repeat_interleave(2, dim=2)[..., ::2]
    with guarded():
        matched, successors = ngram_lookup(table, *columns.T, suffixes)
    assert matched.dtype == successors.dtype == torch.int64
    return torch.stack([matched, successors], dim=-1).tolist()


@pytest.mark.parametrize(
    ("width", "alphabet", "size"),
    [(1, 2, 1), (40, 2, 3), (300, 50, 7), (2500, 3, 10), (1100, 2, 64)],
)
def test_lookup_equals_a_plain_search(device, width, alphabet, size):
    rng = random.Random(width)
    history = [rng.choices(range(alphabet), k=width) for _ in range(4)]
    slots, lengths = [2, 0, 3], [width, rng.randint(1, width), 1]
    suffixes = []
    for slot, length in zip(slots, lengths, strict=True):
        padded = [-1] * size + history[slot]
        ends = [length, rng.randint(1, length), width]  # the newest, an older, and a stale part
        suffixes.append([padded[end : end + size] for end in ends] + [[alphabet] * size])
    expected = [
        [search(history[slot][:length], suffix) for suffix in each]
        for slot, length, each in zip(slots, lengths, suffixes, strict=True)
    ]
    assert lookup(device, history, slots, lengths, suffixes) == expected


@pytest.mark.parametrize(
    ("tokens", "suffix", "expected"),
    [
        ([1, 2, 9, 2, 8], [1, 2], [2, 2]),  # longer beats later
        ([1, 2, 9, 1, 2, 8], [1, 2], [2, 5]),  # later beats earlier
        ([7, 1, 2], [1, 2], [0, 0]),  # no successor
        ([3, -1, 2, 5], [3, -1, 2], [1, 3]),
        ([2, 5], [-1, -1, 2], [1, 1]),
        ([4] * 70, [4] * 64, [64, 69]),
    ],
)
def test_which_match_wins(device, tokens, suffix, expected):
    assert lookup(device, [tokens], [0], [len(tokens)], [[suffix]]) == [[expected]]


def test_matches_across_tiles_of_a_long_history(device):
    tokens = [0] * 40_000
    tokens[1022:1026], tokens[33_790:33_794] = [1, 2, 3, 4], [1, 2, 3, 5]
    found = lookup(device, [tokens], [0], [len(tokens)], [[[1, 2, 3, 4], [9, 1, 2, 3]]])
    assert found == [[[4, 1026], [3, 33_793]]]


def test_arguments_that_do_not_fit_are_refused():
    history, indices = torch.zeros(2, 5, dtype=torch.long), torch.ones(2, dtype=torch.long)
    with pytest.raises(ValueError, match="must have shape"):
        ngram_lookup(history, indices, indices, history)
    with pytest.raises(ValueError, match=r"must have shape \[2\]"):
        ngram_lookup(history, indices, indices[:1], history[:, None])


@pytest.mark.gpu
def test_a_captured_lookup_follows_a_growing_history():
    history = torch.randint(4, (1, 5000), generator=torch.Generator().manual_seed(0)).cuda()
    slots, lengths = torch.tensor([[0], [1]], device="cuda")
    suffixes = history[None, :, :12].clone()
    graph, result = capture(lambda: ngram_lookup(history, slots, lengths, suffixes))
    for length in (30, 1025, 5000):
        lengths.fill_(length)
        suffixes.copy_(history[:, length - 12 : length])
        graph.replay()
        expected = search(history[0, :length].tolist(), suffixes.flatten().tolist())
        assert [int(each) for each in result] == expected


def launch_lookup(batch, width, num_suffixes, size):
    slots, lengths = torch.empty(2, batch, dtype=torch.long)
    suffixes = torch.empty(batch, num_suffixes, size, dtype=torch.long)
    ngram_lookup(torch.empty(2, width, dtype=torch.long), slots, lengths, suffixes)


def test_batch_sizes_and_lengths_share_one_compilation():
    shapes = [(1, 1, 1, 1), (3, 1001, 4, 3), (16, 16_384, 16, 64), (129, 131_072, 1, 16)]
    check_compiles_once(launch_lookup, *shapes)
