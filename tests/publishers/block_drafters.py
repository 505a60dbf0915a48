"""Tiny DSpark and DFlash drafters that each publisher's own code builds, saves and runs.

Each function takes a folder, the target and some config keys, saves a drafter in the folder, and
returns its oracle. That takes a committed sequence and the tokens drafted after it, and gives each
draft's logits [drafts, draft vocabulary] and, with such a head, its confidence logit.
"""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import Qwen3Config

from tests.models import GEOMETRY, VOCAB, WIDTH

BLOCK, MASK, RANK = 4, 7, 6
FEATURES = [0, 2]
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 9}


def z_lab(folder, target, nested=(), **keys):
    from dflash import model as theirs

    nested = {
        "mask_token_id": MASK,
        "target_layer_ids": FEATURES,
        "block_size": BLOCK,
        **dict(nested),
    }
    nested = {key: value for key, value in nested.items() if value is not None}
    config = Qwen3Config(**_geometry(keys), num_target_layers=4, dflash_config=nested)
    selects = "selector_rank" in nested
    model = _randomise((theirs.DFlash2DraftModel if selects else theirs.DFlashDraftModel)(config))
    model.save_pretrained(folder)
    scale = float(theirs._draft_value(config, "input_embedding_scale", 1.0))

    def oracle(sequence, drafts):
        block = torch.tensor([sequence[-1:] + [MASK] * (model.block_size - 1)])
        hidden = model(
            position_ids=torch.arange(len(sequence) - 1 + model.block_size)[None],
            noise_embedding=theirs._raw_input_embeddings(target, block, scale),
            target_hidden=theirs.extract_context_feature(
                _states(target, sequence[:-1]), model.target_layer_ids
            ),
        )[:, 1:]
        logits = model.compute_logits(hidden, target.lm_head)[..., : config.vocab_size]
        if not selects:
            return logits[0], None
        # Their selector samples a path, so it is run on one position at a time, and overheard.
        previous, scores = torch.tensor(sequence[-1:] + drafts[:-1]), []
        with mock.patch.object(theirs, "_sampling_probs", lambda s, _: scores.append(s) or s.exp()):
            _, candidates, _ = model.candidate_selector.select(
                hidden.transpose(0, 1), logits.transpose(0, 1), previous, temperature=1.0
            )
        return _among(candidates[:, 0], scores[0][:, 0], config.vocab_size), None

    oracle.model = model
    return oracle


def speculators(folder, target, kind, layers=(), family=Qwen3Config, draft_vocab=VOCAB, **keys):
    import speculators as theirs
    from speculators.losses import resolve_loss_config
    from speculators.models.dspark import core

    target.save_pretrained(verifier := folder / "verifier")
    maps = {}
    if draft_vocab < VOCAB:
        kept = torch.arange(draft_vocab) * (VOCAB // draft_vocab)
        maps = {
            "d2t": kept - torch.arange(draft_vocab),
            "t2d": torch.isin(torch.arange(VOCAB), kept),
        }
    name = {"dspark": "DSpark", "dflash": "DFlash", "dflash2": "DFlash2", "xpress": "XPress"}[kind]
    model = getattr(theirs, f"{name}DraftModel").from_training_args(
        family(**_geometry(dict(layers))),
        **maps,
        verifier_name_or_path=str(verifier),
        draft_vocab_size=draft_vocab,
        target_layer_ids=[layer + 1 for layer in FEATURES],
        **{"block_size": BLOCK, "mask_token_id": MASK, "markov_rank": RANK} | SELECTOR | keys,
        draft_attn_impl="eager",
    )
    _randomise(model, but=("embed_tokens", "lm_head")).save_pretrained(folder)
    first = 0 if model.config.sample_from_anchor else 1

    def oracle(sequence, drafts):
        """Their training pass, with one anchor, and the drafts as the text that follows it."""
        tokens = torch.tensor([sequence + drafts + [0] * BLOCK])
        states = _states(target, tokens[0].tolist())
        features = torch.cat([states[layer] for layer in model.target_layer_ids], dim=-1)
        is_anchor = F.one_hot(torch.tensor([len(sequence) - 1]), tokens.shape[1])
        inputs = features, tokens, is_anchor, states[-1], torch.zeros_like(tokens)
        if kind == "dspark":
            with mock.patch.object(core, "compute_metrics", return_value=(0, {})) as loss:
                model(*inputs, loss_config=resolve_loss_config("kl_div", "eager"), max_anchors=1)
            logits, _, confidence = loss.call_args.args[:3]
            return logits[0, first:], None if confidence is None else confidence[0, first:]
        hidden, logits, _, _, rows = model._backbone_forward(*inputs, max_anchors=1)
        if kind == "dflash2":
            previous = model._predecessor_ids(tokens, rows)
            logits = _among(*model.candidate_selector.select(logits, hidden, previous), VOCAB)
        return logits[0, first:], None

    return oracle


def specforge(folder, target, name, nested=(), **keys):
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling import draft as theirs

    nested = {"mask_token_id": MASK, "target_layer_ids": FEATURES, **dict(nested)}
    config = Qwen3Config(**_geometry(keys), num_target_layers=4, block_size=BLOCK)
    config.dflash_config, config._attn_implementation = nested, "sdpa"
    model = _randomise(getattr(theirs, name)(config))
    model.save_pretrained(folder)
    embedding = torch.nn.Embedding.from_pretrained(target.get_input_embeddings().weight)
    trainer = OnlineDFlashModel(model, target.lm_head, embedding, MASK, BLOCK, "sdpa")
    first = 0 if name == "DSparkDraftModel" else 1

    def oracle(sequence, drafts):
        """Their training pass. Their `spec_generate` drops DSpark's first row, unlike it."""
        anchor = torch.tensor([[len(sequence) - 1]]), torch.tensor([[True]])
        features = theirs.extract_context_feature(_states(target, sequence), model.target_layer_ids)
        with mock.patch.object(trainer, "_sample_anchor_positions", return_value=anchor):
            hidden = trainer._forward_draft_blocks(torch.tensor([sequence]), features, None)[2]
        hidden, previous = hidden[:, first:], torch.tensor([sequence[-1:] + drafts[:-1]])
        logits = target.lm_head(hidden)[..., : config.vocab_size]
        logits = model.apply_logits_head(logits, prev_token_ids=previous, hidden_states=hidden)
        confidence = model.predict_confidence(hidden, prev_token_ids=previous)
        return logits[0], None if confidence is None else confidence[0]

    return oracle


def modelopt(folder, target, architecture=(), **keys):
    from modelopt.torch import speculative

    architecture = GEOMETRY | {"target_layer_ids": FEATURES, **dict(architecture)}
    options = {"block_size": BLOCK, "mask_token_id": MASK, "use_torch_compile": False} | keys
    options = {f"dflash_{key}": value for key, value in options.items()}
    options["dflash_architecture_config"] = architecture
    model = speculative.convert(copy.deepcopy(target), [("dflash", options)]).eval()
    module, kind = _randomise(model.dflash_module), architecture.get("projector_type")
    model.get_exporter().export(folder)

    def oracle(sequence, drafts):
        anchor, previous = torch.tensor([sequence[-1:]]), torch.tensor(sequence[-1:] + drafts[:-1])
        hidden = model._draft_block(anchor, _states(target, sequence[:-1]))[0]
        hidden = hidden if kind == "dspark" else hidden[1:]
        logits, confidence = model._base_model_lm_head(hidden), None
        if kind == "dspark":
            logits = logits + module.compute_markov_bias(previous, hidden)
            if module.use_confidence_head:
                confidence = module.compute_confidence_logits(previous, hidden)
        elif kind == "dflash2":
            selector = module.candidate_selector
            unary, candidates = logits.topk(selector.top_k)
            scores = selector.score_candidates(candidates, unary, hidden, previous)
            logits = _among(candidates, scores, VOCAB)
        return logits, confidence

    oracle.model = model
    return oracle


def _geometry(keys):
    return GEOMETRY | {"vocab_size": VOCAB, "rms_norm_eps": 1e-2} | keys


def _states(target, tokens):
    return target(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def _among(candidates, scores, size):
    return scores.new_full((*scores.shape[:-1], size), -torch.inf).scatter(-1, candidates, scores)


def _randomise(model, but=()):
    """Their own initial values leave many parts at zero or one, where a fault wouldn't show."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if not name.startswith(but):
            noise = torch.randn(weight.shape, generator=generator)
            is_gain = "norm" in name
            weight.copy_(1 + noise / 4 if is_gain else noise * min(weight.shape[-1], WIDTH) ** -0.5)
            if "base_kernel" in name or "sink" in name:
                weight *= 4
    return model.eval()
