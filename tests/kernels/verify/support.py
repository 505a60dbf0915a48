"""Short ways to state a verifier case."""

import torch
from scipy import stats

from forerun.config.sampling import SamplingParams
from forerun.kernels.verify import SamplingBatch, sample_drafts, verify


def pack_bitmask(allowed):
    """[..., V] bool as xgrammar's [..., ceil(V / 32)] int32."""
    bits = torch.nn.functional.pad(allowed.long(), (0, -allowed.shape[-1] % 32))
    return (bits.unflatten(-1, (-1, 32)) << torch.arange(32, device=bits.device)).sum(-1).int()


def certain(tokens, vocab=8):
    """Logits that leave no doubt about `tokens`."""
    return torch.nn.functional.one_hot(torch.tensor(tokens), vocab) * 100.0 - 100


def sampling_batch(device, count=1, **options):
    """`count` requests with the same options, and seeds from 0 up."""
    params = [SamplingParams(**{"seed": seed, **options}) for seed in range(count)]
    return SamplingBatch.from_params(params, device)


def run(device, logits, drafts, options=None, positions=None, **keywords):
    """Verifies lists or tensors. Requests are greedy unless there are `options`."""
    logits = torch.as_tensor(logits, device=device)
    drafts = torch.as_tensor(drafts, dtype=torch.int64, device=device)
    params = options
    if not isinstance(options, SamplingBatch):
        params = sampling_batch(device, len(drafts), **(options or {"temperature": 0}))
    positions = torch.tensor(positions or [0] * len(drafts), dtype=torch.int64, device=device)
    for name, value in keywords.items():
        if isinstance(value, list | torch.Tensor):
            keywords[name] = torch.as_tensor(value, device=device)
    return verify(logits, drafts, params, positions, **keywords)


def emitted(out):
    rows = zip(out.tokens.tolist(), out.lengths.tolist(), strict=True)
    return [tokens[:length] for tokens, length in rows]


class Trials:
    """Many independent steps of one request: the same slot at different positions."""

    def __init__(self, device, count, **options):
        self.device, self.count = device, count
        self.params = sampling_batch(device, **options)
        self.slots = torch.zeros(count, dtype=torch.int32, device=device)
        self.positions = torch.arange(count, device=device) * 16

    def each(self, values):
        values = torch.as_tensor(values, device=self.device)
        return values.expand(self.count, *values.shape)

    def draft(self, logits, method, **keywords):
        """[count, N] drafts from `logits`, [N, Vd]."""
        keywords["slots"] = self.slots
        columns = [
            sample_drafts(
                self.each(row), self.params, self.positions + j, method, depth=j, **keywords
            )
            for j, row in enumerate(logits)
        ]
        return torch.stack(columns, 1)

    def verify(self, logits, drafts, parents=None, draft_logits=None, method="match", **keywords):
        drafts = drafts if torch.is_tensor(drafts) else self.each(drafts).long()
        parents, draft_logits = (x if x is None else self.each(x) for x in (parents, draft_logits))
        arguments = (drafts, self.params, self.positions, parents, draft_logits, method)
        return verify(self.each(logits), *arguments, slots=self.slots, **keywords)


def p_value(outcomes, probabilities):
    """Of a chi-square test that `outcomes` were drawn from `probabilities`."""
    probabilities = torch.as_tensor(probabilities, dtype=torch.float64).cpu()
    counts = outcomes.cpu().long().bincount(minlength=len(probabilities))
    possible = probabilities > 0
    if counts[~possible].any():
        return 0.0
    expected = probabilities[possible] / probabilities.sum() * len(outcomes)
    return stats.chisquare(counts[possible], expected).pvalue


def assert_drawn_from(outcomes, probabilities):
    assert p_value(outcomes, probabilities) > 1e-4, outcomes.long().bincount() / len(outcomes)
