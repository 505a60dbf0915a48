"""Which requests run in each step: first come, first served, within the slots and the pages."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from forerun.engine.cache import PagedCache
from forerun.engine.pages import PAGE_SIZE, extend_page_keys
from forerun.engine.request import Request
from forerun.host import Phase, StepShape, Work
from forerun.speculator import Speculator


class Scheduler:
    """Admits, preempts and retires requests. The speculator knows each by its `result`.

    Attributes:
        running: The requests that hold a slot, oldest first.
        waiting: The rest. One that was aborted stays until its turn comes, and is then dropped.
    """

    def __init__(
        self,
        speculator: Speculator,
        cache: PagedCache,
        chunk_size: int,
        eos_tokens: tuple[int, ...],
        prefix_caching: bool,
    ) -> None:
        self._speculator, self._cache = speculator, cache
        self._chunk_size, self._eos_tokens = chunk_size, eos_tokens
        self._prefix_lookahead = speculator.needs.prefix_lookahead if prefix_caching else None
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        # The prefix-cache keys of each slot's first pages.
        self._page_keys: dict[int, list[bytes]] = {}
        # The request that last found too few pages, if none has been freed since.
        self._short_of_pages: Request | None = None

    def schedule(self) -> dict[Request, int]:
        """One step's rows: for every decoding request, and for up to a chunk's worth of prompts."""
        self.retire()
        batch: dict[Request, int] = {}
        prompt_rows = self._chunk_size
        # Preemption shortens `running` from the end, and admission lengthens it.
        index = 0
        while index < len(self.running) or (prompt_rows and self._admit()):
            request = self.running[index]
            index += 1
            work = self._speculator.next_work(request.result)
            if work.phase == Phase.DECODE:
                if not self._make_room(request, work):
                    break
                batch[request] = work.num_rows
            elif prompt_rows:
                batch[request] = min(work.num_rows, prompt_rows)
                prompt_rows -= batch[request]
        return batch

    def reserve_ahead(self, requests: Sequence[Request], in_flight: StepShape) -> bool:
        """Reserves pages for the step after the one in flight, unless that step had better wait."""
        if self._may_admit():
            return False
        bounds = [self._speculator.next_work(one.result, after=in_flight) for one in requests]
        # A request has one more token than it has cached.
        if all(
            work.start + 1 - len(request.result.prompt_token_ids) >= request.max_tokens
            for request, work in zip(requests, bounds, strict=True)
        ):
            return False
        # Near the limit, how many drafts fit depends on the true start.
        if any(work.start + work.num_rows >= self._speculator.max_seq_len for work in bounds):
            return False
        pages, cells = self._cache.pages, [(work.slot, self._cells(work)) for work in bounds]
        if sum(pages.missing(*wanted) for wanted in cells) > pages.free_pages:
            return False
        return all(self._cache.reserve(*wanted) for wanted in cells)

    def retire(self) -> None:
        """Offers the pages that are now final, and frees the requests that have ended."""
        for request in self.running[:]:
            if self._prefix_lookahead is not None and request.result.finish_reason != "error":
                state = self._speculator.requests[request.result]
                keys = self._page_keys[state.slot]
                final_cells, known = (
                    state.cached - state.backlog - self._prefix_lookahead,
                    len(keys),
                )
                extend_page_keys(keys, request.tokens, final_cells, self._prefix_lookahead)
                for index in range(known, len(keys)):
                    self._cache.pages.publish(state.slot, index, keys[index])
            if request.result.finish_reason:
                self._evict(request)
        self._drop_aborted()

    def restart(self) -> None:
        """Trusts nothing but the requests' tokens: each will prefill all that it has again."""
        waiting = set(self.waiting)
        self.waiting.extendleft(one for one in reversed(self.running) if one not in waiting)
        self.running, self._short_of_pages = [], None
        self._cache.reset()
        self._speculator.clear()

    def _may_admit(self) -> bool:
        has_slot = len(self.running) < self._speculator.max_batch_size
        return has_slot and bool(self.waiting) and self.waiting[0] is not self._short_of_pages

    def _admit(self) -> bool:
        self._drop_aborted()
        if not self._may_admit() or (slot := self._speculator.free_slot()) is None:
            return False
        request = self.waiting[0]
        keys: list[bytes] = []
        if self._prefix_lookahead is not None:
            # The last token is always run, for its logits.
            extend_page_keys(keys, request.tokens, len(request.tokens) - 1, self._prefix_lookahead)
        cells = len(request.tokens) + self._speculator.needs.lookahead_cells
        with ExitStack() as on_failure:
            on_failure.callback(self._cache.release, slot)
            cached = self._cache.pages.reuse_prefix(slot, keys)
            # A page to spare for each running request saves a newcomer from instant preemption.
            if not self._cache.reserve(slot, cells, spare_pages=len(self.running)):
                self._short_of_pages = request
                return False
            self._speculator.add(
                request.result,
                request.result.prompt_token_ids,
                request.params,
                eos_token_ids=self._eos_tokens,
                output=request.result.token_ids,
                cached=cached,
            )
            on_failure.pop_all()
        self._page_keys[slot] = keys[: cached // PAGE_SIZE]
        if not request.result.token_ids:
            request.result.stats.cached_prompt_tokens = cached
        self.running.append(request)
        self.waiting.popleft()
        return True

    def _cells(self, work: Work) -> int:
        return work.start + work.num_rows + self._speculator.needs.lookahead_cells

    def _make_room(self, request: Request, work: Work) -> bool:
        """Preempts younger requests until this one's cells fit; false if it had to go itself."""
        while not self._cache.reserve(work.slot, self._cells(work)):
            youngest = self.running[-1]
            # Queued first, so that no interrupt finds it in neither list.
            self.waiting.appendleft(youngest)
            try:
                self._evict(youngest)
            except torch.OutOfMemoryError:
                self.waiting.popleft()
                raise
            youngest.result.stats.preemptions += 1
            if youngest is request:
                return False
        return True

    def _evict(self, request: Request) -> None:
        slot = self._speculator.requests[request.result].slot
        self._speculator.remove(request.result)
        self._cache.release(slot)
        self.running.remove(request)
        self._short_of_pages = None

    def _drop_aborted(self) -> None:
        while self.waiting and self.waiting[0].result.finish_reason:
            self.waiting.popleft()
