"""The exact law of a step on a tiny vocabulary, read off the PyTorch back end with no sampling.

Each acceptance threshold is found by bisecting on its uniform, and the last token's weights are
caught on their way to the draw. Summed over every possible chain, they must give the target's law.
"""

import itertools

import pytest
import torch

from forerun.kernels.verify import verify
from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.torch_backend import noise, ratio
from tests.kernels.verify.support import sampling_batch

VOCAB, DRAFTS = 3, 3
CHAINS = torch.tensor(list(itertools.product(range(VOCAB), repeat=DRAFTS)))


def random_model(generator, zeros):
    """Table `k` holds the next token's probabilities after each prefix of `k` tokens."""
    tables = [torch.rand([VOCAB] * (k + 1), generator=generator) ** 2 for k in range(DRAFTS + 1)]
    for table in tables:
        table[..., 0] *= torch.rand(table.shape[:-1], generator=generator) >= zeros
    return [table / table.sum(-1, keepdim=True) for table in tables]


def rows_along_chains(model):
    return torch.stack(
        [torch.stack([t[tuple(c[:k])] for k, t in enumerate(model)]) for c in CHAINS]
    )


def probability(model, tokens, start=0):
    steps = [model[k][tuple(tokens[: k + 1])].item() for k in range(start, len(tokens))]
    return torch.tensor(steps, dtype=torch.float64).prod().item()


class Probe:
    """Verifies every chain with chosen uniforms."""

    def __init__(self, monkeypatch, p, q, method):
        self.p, self.q, self.method = rows_along_chains(p), rows_along_chains(q)[:, :-1], method
        self.params = sampling_batch("cpu", len(CHAINS))
        uniforms, race = noise.uniforms, ratio.race

        def chosen(key, positions, stream, count):
            if stream == Stream.ACCEPT:
                return self.uniforms[:, None]
            return uniforms(key, positions, stream, count)

        def spy(weights, *arguments):
            self.last = weights / weights.sum(1, keepdim=True)
            return race(weights, *arguments)

        monkeypatch.setattr(noise, "uniforms", chosen)
        monkeypatch.setattr(ratio, "race", spy)

    def keeps(self, count, uniform):
        """Whether `count` drafts are kept, if earlier tests pass and later ones fail."""
        self.uniforms = (torch.arange(DRAFTS) >= count).float().repeat(len(CHAINS), 1) * 1e30
        if count:
            self.uniforms[:, count - 1] = uniform
        arguments = (CHAINS, self.params, CHAINS[:, 0], None, self.q.log(), self.method)
        return verify(self.p.log(), *arguments).lengths == count + 1

    def threshold(self, count):
        low = torch.zeros(len(CHAINS))
        for bit in range(1, 24):
            low += self.keeps(count, low + 2.0**-bit) * 2.0**-bit
        return low.double()


@pytest.mark.parametrize("method", ["rejection", "block"])
@pytest.mark.parametrize(("seed", "zeros"), [(0, 0.0), (1, 0.4), (2, 0.4)])
def test_exact_law(monkeypatch, method, seed, zeros):
    generator = torch.Generator().manual_seed(seed)
    p, q = random_model(generator, zeros), random_model(generator, zeros)
    probe = Probe(monkeypatch, p, q, method)
    passes = torch.stack([probe.threshold(count) for count in range(1, DRAFTS + 1)], 1)
    drafted = torch.tensor([probability(q, chain) for chain in CHAINS])
    sequences = list(itertools.product(range(VOCAB), repeat=DRAFTS + 1))

    law = torch.zeros(len(sequences), dtype=torch.float64)
    for count in range(DRAFTS + 1):
        if method == "block":
            own, later = passes[:, max(count - 1, 0) : count], passes[:, count:]
        else:
            own, later = passes[:, :count], passes[:, count : count + 1]
        chance = drafted * own.prod(1) * (1 - later).prod(1)
        probe.keeps(count, 0.0)
        for index, tokens in enumerate(sequences):
            same_prefix = (CHAINS[:, :count] == torch.tensor(tokens[:count])).all(1)
            emitted = (chance * probe.last[:, tokens[count]])[same_prefix & (chance > 0)].sum()
            law[index] += emitted * probability(p, tokens, start=count + 1)

    exact = torch.tensor([probability(p, tokens) for tokens in sequences], dtype=torch.float64)
    torch.testing.assert_close(law, exact, atol=2e-6, rtol=0)
