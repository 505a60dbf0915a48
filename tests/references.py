"""Naive drafters that recompute everything from the committed tokens, with no cache of any kind.

They share only weights with the code under test.
"""

import copy
import inspect

import torch
import torch.nn.functional as F
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class MTPReference:
    def __init__(self, model, drafter):
        self.model, self.modules = model, list(drafter.layers)
        self.blocks = []
        for module in self.modules:
            index = module.block.wrapped.self_attn.layer_idx
            block = type(model.model.layers[index])(copy.deepcopy(model.config), index)
            block.to(model.dtype).eval().load_state_dict(module.block.wrapped.state_dict())
            self.blocks.append(block)

    def _run(self, number, tokens, hidden):
        module, block = self.modules[number], self.blocks[number]
        embedded = self.model.get_input_embeddings()(torch.tensor(tokens))
        parts = [rms_norm(embedded, module.enorm.weight), rms_norm(hidden, module.hnorm.weight)]
        joined = F.linear(torch.cat(parts, 1), module.eh_proj.weight)[None]
        positions = torch.arange(len(tokens))[None]
        rotary = self.model.model.rotary_emb
        typed = "layer_type" in inspect.signature(rotary.forward).parameters
        rotation = rotary(joined, positions, *["full_attention"] * typed)
        slides = self.model.config.model_type == "mistral"
        make_mask = create_sliding_window_causal_mask if slides else create_causal_mask
        mask = make_mask(self.model.config, joined, None, None)
        output = block(joined, attention_mask=mask, position_embeddings=rotation)[0]
        return rms_norm(output, module.norm.weight)

    def _target_states(self, sequence):
        return self.model.model(torch.tensor([sequence[:-1]])).last_hidden_state[0]

    def eagle_logits(self, sequence, path):
        """The logits of the draft that follows `path`."""
        hidden = self._target_states(sequence)
        for depth in range(len(path) + 1):
            last = self._run(0, sequence[1:] + path[:depth], hidden)[-1:]
            hidden = torch.cat([hidden, last])
        return self.model.lm_head(last[0])

    def vanilla_logits(self, sequence, path):
        hidden = self._target_states(sequence)
        for depth in range(len(path) + 1):
            tokens = (sequence + path[:depth])[depth + 1 :]
            hidden = self._run(depth % len(self.modules), tokens, hidden)
        return self.model.lm_head(hidden[-1])


def dspark_block(weights, config, features, anchor, embed, mask_token, size, causal_sliding=False):
    """The block's normed states [size, d], from a checkpoint's tensors and `features` [n, F]."""
    length, head_dim, eps = len(features), config.head_dim, config.rms_norm_eps
    context = rms_norm(features @ weights["fc.weight"].T, weights["hidden_norm.weight"], eps)
    hidden = embed[[anchor] + [mask_token] * (size - 1)]
    if "shortcut.rows" in weights:
        hidden = rms_norm(hidden, 1, 0) @ weights["shortcut.token_proj.weight"].T
        hidden += weights["shortcut.context_proj.weight"] @ context[-1] + weights["shortcut.rows"]
    positions = torch.arange(length + size)
    exponents = torch.arange(0, head_dim, 2) / head_dim
    angles = positions[:, None, None] * config.rope_parameters["rope_theta"] ** -exponents

    def rotate(x, turns):
        low, high = x.chunk(2, -1)
        return torch.cat(
            [low * turns.cos() - high * turns.sin(), high * turns.cos() + low * turns.sin()], -1
        )

    for index, layer_type in enumerate(config.layer_types):
        prefix = f"layers.{index}."
        w = {
            name.removeprefix(prefix).split(".")[-2]: tensor
            for name, tensor in weights.items()
            if name.startswith(prefix)
        }
        normed = rms_norm(hidden, w["input_layernorm"], eps)
        sources = torch.cat([context, normed])
        q = (normed @ w["q_proj"].T).unflatten(1, (-1, head_dim))
        k, v = ((sources @ w[name].T).unflatten(1, (-1, head_dim)) for name in ("k_proj", "v_proj"))
        q = rotate(rms_norm(q, w["q_norm"], eps), angles[length:])
        k = rotate(rms_norm(k, w["k_norm"], eps), angles)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * head_dim**-0.5
        if layer_type == "sliding_attention":
            behind = positions[length:, None] - positions
            hidden_cells = (behind >= config.sliding_window) | (behind < 0) & causal_sliding
            scores = scores.masked_fill(hidden_cells, -torch.inf)
        hidden = (
            hidden + torch.einsum("hqk,khd->qhd", scores.softmax(2), v).flatten(1) @ w["o_proj"].T
        )
        normed = rms_norm(hidden, w["post_attention_layernorm"], eps)
        hidden = (
            hidden
            + (F.silu(normed @ w["gate_proj"].T) * (normed @ w["up_proj"].T)) @ w["down_proj"].T
        )
    return rms_norm(hidden, weights["norm.weight"], eps)


def dspark_heads(weights, head, states, previous):
    """The logits and the confidence logit after `previous`: the anchor, then the drafts so far."""
    logits, confidence, state = head @ states[len(previous) - 1], None, None
    for hidden, token in zip(states, previous, strict=False):
        features = embedded = hidden[:0]
        if "markov_head.markov_w1.weight" in weights:
            features = embedded = weights["markov_head.markov_w1.weight"][token]
            state = torch.zeros_like(embedded) if state is None else state
        if "markov_head.gate_proj.weight" in weights:
            gate = _affine(weights, "markov_head.gate_proj", hidden, embedded)
            features = gate.sigmoid() * embedded
        if "markov_head.joint_proj.weight" in weights:
            g, c, o = _affine(weights, "markov_head.joint_proj", state, embedded, hidden).chunk(3)
            state, features = g.sigmoid() * state + (1 - g.sigmoid()) * c.tanh(), o.tanh()
    if len(features):
        logits = logits + weights["markov_head.markov_w2.weight"] @ features
    if "confidence_head.proj.weight" in weights:
        reads_token = weights["confidence_head.proj.weight"].shape[1] > len(hidden)
        confidence = _affine(weights, "confidence_head.proj", hidden, *[embedded] * reads_token)[0]
    return logits, confidence


def _affine(weights, name, *inputs):
    return weights[f"{name}.weight"] @ torch.cat(inputs) + weights[f"{name}.bias"]


def target_features(model, sequence, layers):
    """The joined outputs of zero-based `layers` for all tokens but the newest."""
    states = model(torch.tensor([sequence[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([states[-1 if layer == "final" else layer + 1][0] for layer in layers], 1)


def longest_match(history, suffix):
    """(length, next token) of the latest of the longest matches of `suffix`'s end in `history`."""
    for length in range(len(suffix), 0, -1):
        for end in range(len(history) - 1, length - 1, -1):
            if history[end - length : end] == suffix[-length:]:
                return length, end
    return 0, 0


def build_tree(children_of, width, depth, size):
    """The best paths, best first. `children_of(path)` maps tokens to chances, best first."""
    frontier, candidates = [((), 1.0)], []
    for _ in range(depth):
        level = [
            ((*path, token), score * chance)
            for path, score in frontier
            for token, chance in list(children_of(list(path)).items())[:width]
        ]
        candidates += level
        frontier = sorted(level, key=lambda node: -node[1])[:width]
    return sorted(candidates, key=lambda node: -node[1])[:size]


def paths_of(tokens, parents):
    paths = [()]
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*paths[parent], token))
    return [path for path in paths[1:] if path[-1] >= 0]


def record_drafts(llm):
    """A list that gains (committed sequence, index in the batch, drafts) at each drafting."""
    records = []

    def hook(worker, arguments, output):
        step = arguments[5]
        for index, work in enumerate(step.work):
            length = int(output.new_tokens_lens[index])
            if length and step.draft_len:
                end = work.start + (1 if work.phase.name == "DECODE" else work.num_rows) + length
                sequence = step.requests.tokens[work.slot, :end].tolist()
                records.append((sequence, index, output.next_drafts))

    llm.worker.register_forward_hook(hook)
    return records
