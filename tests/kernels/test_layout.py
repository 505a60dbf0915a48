from dataclasses import replace

import pytest
import torch

from forerun.kernels.layout import RowLayout, TreeMask
from tests.kernels.paged import Request, make_layout, random_parents

RAGGED = [Request(0, 5), Request(9, 1), Request(3, 4)]
TREES = [
    Request(7, 9, random_parents(9, seed=0, reach=3)),
    Request(2, 6),
    Request(14, 3, random_parents(12, seed=1, reach=3)),
]


def test_rows_map_to_requests_and_cells():
    layout = make_layout(RAGGED, padding=2)
    assert layout.row_counts.tolist() == [5, 1, 4]
    assert layout.last_rows.tolist() == [4, 5, 9]
    assert layout.is_real.tolist() == [True] * 10 + [False] * 2
    assert layout.requests.tolist() == [0, 0, 0, 0, 0, 1, 2, 2, 2, 2, 2, 2]
    assert layout.row_indices.tolist() == [0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 3, 3]
    assert layout.cells.tolist() == [0, 1, 2, 3, 4, 9, 3, 4, 5, 6, 6, 6]


@pytest.mark.parametrize(("starts", "cells"), [([5], [5, 6]), ([5, 0], [5, 6, 0, 1])])
def test_uniform_gives_each_request_the_same_rows(starts, cells):
    layout = RowLayout.uniform(torch.arange(len(starts)), torch.tensor(starts), 2)
    assert layout.cells.tolist() == cells
    assert (layout.row_limits, layout.num_rows) == ((2,) * len(starts), len(cells))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 3, 8])
@pytest.mark.parametrize("requests", [RAGGED, TREES], ids=["ragged", "trees"])
def test_visible_is_the_end_of_each_rows_own_sequence(requests, window, causal):
    layout = make_layout(requests)
    visible = layout.visible(torch.arange(layout.num_rows), 20, window, causal)
    expected = [each.seen(index, window, causal) for each in requests for index in range(each.rows)]
    assert [row.nonzero().flatten().tolist() for row in visible] == expected


def test_a_tree_hides_no_cell_beyond_its_nodes():
    tree = TreeMask(torch.tensor([1]), torch.tensor([[True, False]]))
    layout = RowLayout.uniform(torch.tensor([0]), torch.tensor([4]), 1, tree)
    assert layout.visible(torch.tensor(0), 6).tolist() == [True, True, False, True, True, False]


def test_misshapen_layouts_are_refused():
    layout = make_layout(TREES)
    starts, ancestors = layout.tree.starts, layout.tree.ancestors
    with pytest.raises(ValueError, match=r"offsets must have shape \[4\]"):
        replace(layout, offsets=layout.offsets[1:])
    with pytest.raises(ValueError, match=r"tree.ancestors must have shape .*, got \[17, 12\]"):
        replace(layout, tree=TreeMask(starts, ancestors[1:]))
    with pytest.raises(TypeError, match="bool"):
        replace(layout, tree=TreeMask(starts, ancestors.long()))
