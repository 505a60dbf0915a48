"""What SGLang's scheduler calls: it follows the requests, and runs each step."""

import logging
import random
from http import HTTPStatus
from typing import Any

import torch

from forerun.host import Phase, Ranks, StepShape, Work
from forerun.integrations.loading import load_worker
from forerun.integrations.sglang import internals
from forerun.integrations.sglang.cache import Pools, StepAttention, cell_limits
from forerun.integrations.sglang.options import decoding_config, hosted, refusal_of
from forerun.integrations.sglang.sampling import StepSampling, params_of
from forerun.integrations.sglang.target import SglangTarget
from forerun.kernels.upload import upload
from forerun.speculator import Speculator
from forerun.step_cost import MeasuredStepCost

logger = logging.getLogger("sglang.forerun")


class ForerunWorker(internals.BaseSpecWorker):
    """The speculator knows a request by its row in SGLang's table."""

    # SGLang would run a model of its own here.
    draft_worker = None

    @torch.no_grad()
    def __init__(self, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker, self._target = target_worker, SglangTarget(target_worker)
        self._runner = runner = target_worker.model_runner
        model, group = runner.model_config, internals.get_parallel().tp_group
        self.speculator = speculator = Speculator(
            *load_worker(decoding_config(), hosted(model), self._target.whole_vocabulary),
            max_batch_size=internals.get_schedule().max_running_requests,
            max_seq_len=model.context_len + 1,
            vocab_size=model.vocab_size,
            device=next(runner.model.parameters()).device,
            ranks=Ranks(group.device_group) if group.world_size > 1 else None,
        )
        needs = speculator.needs
        self._owners: dict[int, Any] = {}
        self._seeds = random.Random(target_worker.random_seed)
        self._target.capture(needs.feature_layers)
        self._pools = Pools(speculator.max_batch_size, needs.lookahead_cells)
        self._find_caches()
        per_cell = self._pools.bytes_per_cell
        internals.charge_memory(per_cell, fixed=per_cell * self._pools.num_spare)
        if needs.prefix_lookahead:
            internals.match_one_token_further()
        internals.screen_requests(refusal_of)
        logger.info(
            "Forerun's %s drafts up to %d tokens, and caches %d bytes for each token.",
            *(type(speculator.worker).__name__, needs.max_drafts, per_cell),
        )

    @torch.no_grad()
    def alloc_memory_pool(self, **pools: Any) -> None:
        super().alloc_memory_pool(**pools)
        self._pools.allocate(*self._target.pools())

    @torch.no_grad()
    def init_cuda_graphs(self) -> None:
        """There are none, but only from now on can the target run. What it lacks shows here."""
        needs = self.speculator.needs
        work = Work(0, Phase.DECODE, 0, 1 + needs.max_drafts)
        self.execute(self.speculator.shape([work], needs.max_depth))
        self.speculator.adapt(lambda: MeasuredStepCost(self))

    def forward_batch_generation(self, batch: Any, pp_proxy_tensors: None = None) -> Any:
        speculator, decodes = self.speculator, batch.forward_mode.is_decode()
        rows = [req.kv.req_pool_idx for req in batch.reqs]
        if decodes:
            # A custom processor may count on seeing every token that precedes its row.
            limits = [1 if req.custom_logit_processor else None for req in batch.reqs]
        else:
            limits = batch.extend_lens
            for req, cached in zip(batch.reqs, batch.prefix_lens, strict=True):
                self._follow(req, cached)
        step = speculator.prepare(dict(zip(rows, limits, strict=True)))
        table = self._pools.table(step, self.req_to_token_pool.req_to_token, batch.req_pool_indices)
        attention = StepAttention(step, self._pools, table)
        if decodes:
            result = self._target.verify(step, attention, batch.reqs, batch.req_pool_indices)
        else:
            result = self._target.run(batch)

        hidden = self._target.features(result.logits_output)
        sampling = StepSampling(self._runner.sampling_pipeline, batch, step, result.logits_output)
        out = speculator.run(step, hidden, sampling.logits(), attention)
        sampling.commit(out)
        for req, update in zip(batch.reqs, speculator.record(step, out), strict=True):
            if update.error:
                reason = "the model's logits were unusable", HTTPStatus.INTERNAL_SERVER_ERROR
                req.request_finish(internals.FINISH_ABORT(*reason, "InternalServerError"))
                req.skip_radix_cache_insert = True

        result.next_token_ids = out.new_tokens.clamp(min=0).flatten()
        result.speculative_num_draft_tokens = out.new_tokens.shape[1]
        result.accept_lens = out.new_tokens_lens
        result.new_seq_lens = batch.seq_lens + out.new_tokens_lens if decodes else batch.seq_lens
        return result

    def prepare_for_kv_cache_release(self, req: Any) -> None:
        """A request has ended. Cells that the drafter sat out must stay out of the radix cache."""
        row = req.kv.req_pool_idx
        if row in self._owners and self._owners[row] is req:
            if self._pools.drafter:
                req.kv.kv_committed_len -= self.speculator.requests[row].backlog
            self.speculator.remove(row)
            del self._owners[row]

    def clear_cache_pool(self) -> None:
        self.speculator.clear()
        self._owners.clear()

    def execute(self, shape: StepShape) -> None:
        """A dummy run of a decode step, while no cell is in use."""
        speculator, device = self.speculator, self.speculator.device
        step = speculator.lay_out(shape, upload(shape.work, device))
        size = len(shape.work), max(cell_limits(step, self._pools.lookahead))
        cells = torch.arange(size[0] * size[1], device=device) % self._runner.token_to_kv_pool.size
        attention = StepAttention(step, self._pools, cells.view(size).int())
        output = self._target.verify(step, attention, [], step.slots).logits_output
        speculator.run(step, self._target.features(output), output.next_token_logits, attention)

    warm_up = execute

    def _find_caches(self) -> None:
        """Runs the drafter on a prompt of zeros, which shows the shapes of its caches."""
        speculator, model = self.speculator, self._runner.model_config
        needs, device = speculator.needs, speculator.device
        shape = speculator.shape([Work(0, Phase.LAST_CHUNK, 0, 1)], needs.max_depth)
        step = speculator.lay_out(shape, upload(shape.work, device))
        table = torch.zeros(1, *cell_limits(step, needs.lookahead_cells), device=device).int()
        width = model.hidden_size * len(needs.feature_layers)
        hidden = torch.zeros(1, width, dtype=model.dtype, device=device)
        logits = torch.zeros(1, model.vocab_size, device=device)
        speculator.run(step, hidden, logits, StepAttention(step, self._pools, table))

    def _follow(self, req: Any, cached: int) -> None:
        """Adds a request that is about to prefill, unless this is just its next chunk.

        SGLang doesn't say when it retracts one. That is removed here, once its row is used again.
        """
        speculator, row = self.speculator, req.kv.req_pool_idx
        prompt, output = req.origin_input_ids, req.output_ids
        if (state := speculator.requests.get(row)) is not None:
            progress = state.cached, state.prefill_len
            if self._owners[row] is req and progress == (cached, len(prompt) + len(output)):
                return
            speculator.remove(row)
        vocab_size = speculator.table.vocab_size
        params = params_of(req.sampling_params, vocab_size, self._seeds.getrandbits(63))
        speculator.add(row, prompt, params, output=output, cached=cached)
        self._owners[row] = req
