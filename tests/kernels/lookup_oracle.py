"""Drafting with no model, in plain Python: a dict for the pool, and a search for each node."""

from collections import Counter

from forerun.kernels.lookup import pool as constants

CERTAIN = constants.CERTAIN_MASS


class Pool:
    """Maps (order, bucket) to a context's key, its masses by token, its total and its stamp."""

    def __init__(self, buckets):
        self.buckets, self.entries = buckets, {}

    def locate(self, text, order):
        context = [token + 1 for token in ([text[0]] * 2 + text)[::-1][:order]]
        key = sum(map(int.__mul__, context, constants.MULTIPLIERS)) % 2**31
        return (order, key % self.buckets), key

    def get(self, text, order):
        place, key = self.locate(text, order)
        stored, *entry = self.entries.get(place, [None])
        return entry if stored == key else [{}, 0, None]

    def learn(self, rows):
        """Takes a step's (text, {token: probability}, is accepted, length of the root's text)."""
        updates = {}
        for text, predicted, _, stamp in sorted(rows, key=lambda row: not row[2]):
            for order, rate in enumerate(constants.RATES):
                place, key = self.locate(text, order)
                old, total, old_stamp = self.get(text, order)
                masses = Counter({token: mass * (256 - rate) // 256 for token, mass in old.items()})
                for token, probability in predicted.items():
                    masses[token] += int(probability * CERTAIN) * rate // 256
                best = sorted(masses, key=lambda token: (masses[token], token))[-8:]
                masses = {token: masses[token] for token in best if masses[token]}
                total = total * (256 - rate) // 256 + CERTAIN * rate // 256
                entry = self.entries[place] if old_stamp == stamp else [key, masses, total, stamp]
                updates.setdefault(place, entry)
        self.entries |= updates


def matches(text, suffix, longest):
    """The best (length, successor) among the successors at each index modulo 8."""
    best = {}
    for successor in range(1, len(text)):
        for size in range(min(longest, successor, len(suffix)), 0, -1):
            if text[successor - size : successor] == suffix[-size:]:
                best[successor % 8] = max(best.get(successor % 8, (0, 0)), (size, successor))
                break
    return best.values()


def children(pool, text, path, score, longest):
    weights, total = Counter(), constants.UNSEEN_WEIGHT
    for order, weight in enumerate(constants.ORDER_WEIGHTS):
        if order == 0 and pool.get(text + path, 1)[1]:
            continue
        masses, share, _ = pool.get(text + path, order)
        weights.update({token: mass * weight for token, mass in masses.items()})
        total += share * weight
    linear, cubic = constants.MATCH_WEIGHTS
    for size, successor in matches(text, text + path, longest):
        size = min(size, constants.LONGEST_WEIGHED)
        weights[text[successor]] += linear * size + cubic * size**3
        total += linear * size + cubic * size**3
    return {token: score * weight // total for token, weight in weights.items()}


def grow(pool, text, *, depth, width, size, longest_match):
    """The drafts in order, each as its path of tokens and its survival."""
    level, nodes = [([], constants.CERTAIN_SCORE)], []
    for _ in range(depth):
        candidates = [
            (chance, parent, token)
            for parent, (path, score) in enumerate(level)
            for token, chance in children(pool, text, path, score, longest_match).items()
            if chance
        ]
        best = sorted(candidates, reverse=True)[:width]
        level = [([*level[parent][0], token], chance) for chance, parent, token in best]
        nodes += level
    nodes.sort(key=lambda node: -node[1])
    return [(path, score / constants.CERTAIN_SCORE) for path, score in nodes[:size]]


def paths(tokens, parents):
    """The path of tokens to each row, the root's first. Padding has none."""
    found = [[]]
    for token, parent in zip(tokens, parents, strict=True):
        assert 0 <= parent < len(found)
        found.append(None if token < 0 else [*found[parent], token])
    return found


def drafts_of(tokens, parents, survival):
    """One request's tensors, as `grow` returns them."""
    pairs = list(zip(paths(tokens.tolist(), parents.tolist())[1:], survival.tolist(), strict=True))
    real = [pair for pair in pairs if pair[0]]
    assert pairs[len(real) :] == [(None, 0)] * (len(pairs) - len(real))
    return real
