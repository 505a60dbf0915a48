"""Passes over a hostile pool, and what attention should give, worked out one row at a time."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from forerun.kernels.attention import PagedPlan
from forerun.kernels.layout import RowLayout, TreeMask


@dataclass(frozen=True)
class Request:
    """`rows` new rows after `start` cells. The last `len(parents)` cells hold a forest."""

    start: int
    rows: int
    parents: tuple[int, ...] = ()

    @property
    def end(self):
        return self.start + self.rows

    @property
    def tree_start(self):
        return self.end - len(self.parents)

    def lineage(self, cell):
        """The cells of the sequence that ends in `cell`, in order of position."""
        if cell < self.tree_start:
            return list(range(cell + 1))
        node, path = cell - self.tree_start, []
        while node >= 0:
            path.append(self.tree_start + node)
            node = self.parents[node]
        return [*range(self.tree_start), *reversed(path)]

    def seen(self, index, window=None, causal=True):
        """The cells that a row attends to."""
        cell = self.start + index
        cells = self.lineage(cell)[-window:] if window else self.lineage(cell)
        return cells if causal else [*cells, *range(cell + 1, self.tree_start)]


def random_parents(size, seed, reach=6):
    """A forest whose nodes each follow one of the `reach` before them, so that it grows deep."""
    rng = random.Random(seed)
    return tuple(rng.randrange(max(-1, node - reach), node) for node in range(size))


def make_layout(requests, device="cpu", padding=0, slack=0):
    """Its tensors are strided views, its slots run backwards, and its limits are `slack` loose."""

    def strided(values):
        return torch.tensor([[-7, value] for value in values], device=device)[:, 1]

    offsets = [0, *accumulate(request.rows for request in requests)]
    num_rows, tree = offsets[-1] + padding, None
    if width := max(len(request.parents) for request in requests):
        ancestors = torch.zeros(width, num_rows, dtype=torch.bool).T
        for request, offset in zip(requests, offsets, strict=False):
            for index in range(request.rows):
                path = request.lineage(request.start + index)[request.tree_start :]
                ancestors[offset + index, [cell - request.tree_start for cell in path]] = True
        tree = TreeMask(strided(request.tree_start for request in requests), ancestors.to(device))
    return RowLayout(
        strided(range(len(requests), 0, -1)),
        strided(offsets),
        strided(request.start for request in requests),
        tuple(request.rows + slack for request in requests),
        num_rows,
        tree,
    )


class Pool:
    """Shuffled pages, in which every cell that no request has written is NaN.

    Attributes:
        places: For each request, the pool cell of each of its cells.
        caches: [layers, pool cells, KV heads, cell size], holding the cells up to each one's end.
    """

    def __init__(self, requests, cell_shape, dtype, device, page_size=16, layers=1, **layout):
        generator = torch.Generator().manual_seed(0)
        limit = max(request.end for request in requests) + layout.get("slack", 0)
        shape = (len(requests) + 1, -(-limit // page_size))
        table = torch.randperm(shape[0] * shape[1], generator=generator).view(shape)
        caches = torch.full((layers, (int(table.max()) + 1) * page_size, *cell_shape), torch.nan)
        self.requests, self.places = requests, []
        for request, pages in zip(requests, table.flip(0).tolist(), strict=False):
            cells = [page * page_size + index for page in pages for index in range(page_size)]
            self.places.append(cells[: request.end])
            size = (layers, request.end, *cell_shape)
            caches[:, self.places[-1]] = torch.randn(size, generator=generator)
        self.caches = caches.to(device, dtype)
        row_layout = make_layout(requests, device, **layout)
        self.plan = PagedPlan(row_layout, table.to(device), page_size, (limit,) * len(requests))

    def rows(self, heads, size):
        """Random [T, heads, size], laid out head by head as a model hands them over."""
        generator = torch.Generator().manual_seed(heads * 1000 + size)
        rows = torch.randn(heads, self.plan.layout.num_rows, size, generator=generator)
        return rows.to(self.caches).transpose(0, 1)

    def attention(self, queries, kind, value_channels=None):
        """[real rows, heads, Dv] float64."""
        heads, key_size = queries.shape[1:]
        cache, remaining, results = self.caches[0].cpu(), iter(queries.cpu().double()), []
        for request, places in zip(self.requests, self.places, strict=True):
            cells = cache[places].double().repeat_interleave(heads // cache.shape[1], dim=1)
            for index in range(request.rows):
                window = kind.window + index if kind.anchored else kind.window
                seen = cells[request.seen(index, window, kind.causal)]
                scores = (seen[..., :key_size] * next(remaining)).sum(-1) * kind.scale
                if kind.softcap is not None:
                    scores = kind.softcap * torch.tanh(scores / kind.softcap)
                if kind.sinks is not None:
                    scores = torch.cat([scores, kind.sinks[None].cpu().double()])
                weights = scores.softmax(0)[: len(seen), :, None]
                results.append(
                    (weights * seen[..., value_channels or slice(key_size, None)]).sum(0)
                )
        return torch.stack(results)
