"""What vLLM's model runner calls: it loads the drafter, follows the requests, and drafts."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.config import SamplingParams
from forerun.host import Phase, Ranks, RequestTable, SpecMetadata, Work, plan_step
from forerun.integrations.vllm import internals
from forerun.integrations.vllm.cache import CacheLayer, DraftAttention
from forerun.integrations.vllm.drafter import load_worker, whole_vocabulary
from forerun.integrations.vllm.options import Options, aux_layers, check_engine
from forerun.integrations.vllm.sampler import model_state_for
from forerun.integrations.vllm.steps import own_logits, own_rows, step_of, verdict_of
from forerun.kernels.upload import upload
from forerun.workers import DraftingWorker, accept

# vLLM's sampler takes a draft for a certain guess, and the likeliest token is then the best one.
_GREEDY = SamplingParams(temperature=0, seed=0)


class ForerunSpeculator(internals.DraftModelSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        for name in internals.NAMES:
            getattr(internals, name)
        self._options = Options.model_validate(vllm_config.speculative_config.speculator_options)
        check_engine(vllm_config, self._options)
        super().__init__(vllm_config, device)
        self._layers: dict[int, CacheLayer] = {}
        self._requests: dict[int, tuple[str, SamplingParams]] = {}
        self._logits: Tensor | None = None

    def load_draft_model(self, target_model: Any, target_attn_layer_names: set[str]) -> nn.Module:
        """Returns all of the drafter that vLLM looks after, which is its caches."""
        vllm_config, group = self.vllm_config, internals.get_tp_group()
        state_type = internals.resolve_model_state_cls(vllm_config, target_model)
        if state_type is not internals.DefaultModelState:
            raise ValueError(
                f"Forerun's plug-in doesn't support {type(target_model).__name__}, which keeps a "
                f"{state_type.__name__} beside its KV cache"
            )
        verify = self._verify if self._options.verifier == "forerun" else None
        see_logits = partial(setattr, self, "_logits")
        target_model.get_model_state_cls = partial(
            model_state_for, see_logits, verify, self._is_real
        )

        borrow = partial(whole_vocabulary, target_model, vllm_config.model_config)
        config = self._options.decoding_config()
        self._worker, self._drafter = load_worker(config, vllm_config.model_config, borrow)
        needs = vllm_config.speculative_config.speculator_config.needs
        # With this much to spare, the table never cuts drafts that vLLM has scheduled.
        length = self.max_model_len + needs.max_drafts + 2
        ranks = Ranks(group.device_group) if group.world_size > 1 else None
        self._table = RequestTable(
            needs, self.max_num_reqs, length, self.vocab_size, self.device, ranks
        )
        self._dummy_run([1])
        layers_by_name = {layer.name: layer for layer in self._layers.values()}
        vllm_config.compilation_config.static_forward_context.update(layers_by_name)
        internals.init_logger("vllm.forerun").info(
            "Forerun's %s drafts up to %d tokens, with %d KV caches. vLLM schedules the drafts, "
            "and the verifier is %s.",
            *(type(self._worker).__name__, needs.max_drafts, len(self._layers)),
            self._options.verifier,
        )
        return nn.ModuleList(self._layers.values())

    def set_attn(self, *_: Any) -> None:
        """The block tables come with each step."""

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Drafting runs eagerly, after the target's graph."""

    def capture(self) -> None:
        """See `init_cudagraph_manager`."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        request, params = new_req_data, _GREEDY
        if self._options.verifier == "forerun" and (asked := request.sampling_params).temperature:
            # vLLM applies every other option to the logits before the verifier sees them.
            seed = None if asked.seed is None else asked.seed % 2**64
            params = SamplingParams(temperature=asked.temperature, seed=seed)
        # vLLM lets in a few ids that only the tokenizer has.
        tokens = [min(token, self.vocab_size - 1) for token in request.prefill_token_ids]
        prompt, output = tokens[: request.prompt_len], tokens[request.prompt_len :]
        self._table.admit(
            req_index, prompt, params, output=output, cached=request.num_computed_tokens
        )
        self._requests[req_index] = request.req_id, params

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for slot, (request_id, _) in list(self._requests.items()):
            if request_id in finished_req_ids:
                self._table.release(slot)
                del self._requests[slot]

    def propose(
        self,
        input_batch: Any,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        *_: Any,
        num_speculative_tokens: int,
        dummy_run: bool = False,
        **more: Any,
    ) -> Tensor:
        """The next drafts, [B, max drafts]."""
        batch, needs = input_batch, self._table.needs
        logits, self._logits = self._logits, None
        if dummy_run:
            if more["is_profile"]:
                self._dummy_run(batch.num_scheduled_tokens.tolist())
            return self.draft_tokens[: batch.num_reqs]

        assert logits is not None
        step = step_of(self._table, batch, num_speculative_tokens)
        states = dict(zip(aux_layers(needs), aux_hidden_states or (), strict=True))
        features = [
            last_hidden_states if layer == "final" else states[layer + 1]
            for layer in needs.feature_layers
        ]
        hidden = own_rows(step, batch, torch.cat(features, 1) if features[1:] else features[0])
        verdict = verdict_of(step, num_sampled, last_sampled.flatten()[step.slots])
        step = replace(step, verdict=verdict)
        drafts = self._run(step, hidden, own_logits(step, batch, logits), attn_metadata)
        # vLLM embeds and verifies every draft, so token 0 stands in for a missing one. Its sampler
        # may even accept that, while ours knows better.
        if self._options.verifier == "vllm":
            self._table.draft_tokens.clamp_(min=0)
        return F.pad(drafts.clamp(min=0), (0, needs.max_drafts - drafts.shape[1]))

    def _run(self, step: SpecMetadata, hidden: Tensor, logits: Tensor, block_tables: Any) -> Tensor:
        attention = DraftAttention(step, self._layers, block_tables, self.max_model_len)
        inputs = step.input_ids, step.position_ids, hidden, logits
        return self._worker(*inputs, attention, step, self._drafter).next_draft_tokens

    @torch.inference_mode()
    def _dummy_run(self, lengths: list[int]) -> None:
        """Prefills prompts of zeros. It shows which caches there are, and the memory it takes."""
        work = [Work(slot, Phase.LAST_CHUNK, 0, length) for slot, length in enumerate(lengths)]
        step, like = plan_step(self._table, work), {"dtype": self.dtype, "device": self.device}
        width = self.hidden_size * len(self._table.needs.feature_layers)
        hidden = torch.zeros(sum(lengths), width, **like)
        self._run(step, hidden, torch.zeros(len(lengths), self.vocab_size, **like), None)

    def _is_real(self, batch: Any) -> bool:
        request = self._requests.get(int(batch.idx_mapping_np[0]))
        return request is not None and request[0] == batch.req_ids[0]

    def _verify(self, processed: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        worker, step = self._worker, step_of(self._table, batch, 0)
        # Rejection sampling treats both models' logits alike, so the temperature is undone.
        scales = [self._requests[work.slot][1].temperature or 1.0 for work in step.work]
        scale = upload(scales, self.device, torch.float32)[step.layout.requests[step.logit_rows]]
        logits = own_logits(step, batch, processed) * scale[:, None]
        vocab = worker.draft_vocab(self._drafter) if isinstance(worker, DraftingWorker) else None
        verified = accept(worker.config, logits, step, vocab).verified
        return verified.tokens.long(), verified.lengths.int()
