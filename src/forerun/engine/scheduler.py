"""Which requests run in each step: first come, first served, within the slots and the pages."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack

from forerun.engine.cache import PagedCache
from forerun.engine.pages import PAGE_SIZE, extend_page_keys
from forerun.engine.request import Request
from forerun.host import Phase, RequestTable, Work


class Scheduler:
    """Admits, preempts and retires requests.

    Attributes:
        running: The requests that hold a slot, oldest first.
        waiting: The rest. One that was aborted stays until its turn comes, and is then dropped.
    """

    def __init__(
        self,
        table: RequestTable,
        cache: PagedCache,
        chunk_size: int,
        eos_tokens: tuple[int, ...],
        prefix_caching: bool,
    ) -> None:
        self._table, self._cache = table, cache
        self._chunk_size, self._eos_tokens = chunk_size, eos_tokens
        self._prefix_lookahead = table.needs.prefix_lookahead if prefix_caching else None
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        # The request that last found too few pages, if none has been freed since.
        self._short_of_pages: Request | None = None

    def schedule(self) -> list[tuple[Request, Work]]:
        """One step's work: every decoding request, and up to a chunk's worth of prompts."""
        self.retire()
        batch: list[tuple[Request, Work]] = []
        prompt_rows = self._chunk_size
        # Preemption shortens `running` from the end, and admission lengthens it.
        index = 0
        while index < len(self.running) or (prompt_rows and self._admit()):
            request = self.running[index]
            index += 1
            if request.decoding:
                rows = 1 + request.waiting_drafts
                work = Work(request.slot, Phase.DECODE, request.cached, rows, request.backlog)
                if not self._make_room(request, work.start + rows):
                    break
            elif prompt_rows:
                remaining = len(request.tokens) - request.cached
                rows = min(remaining, prompt_rows)
                prompt_rows -= rows
                phase = Phase.LAST_CHUNK if rows == remaining else Phase.CHUNK
                work = Work(request.slot, phase, request.cached, rows)
            else:
                continue
            batch.append((request, work))
        return batch

    def reserve_ahead(self, bounds: Sequence[tuple[Request, Work]]) -> bool:
        """Reserves pages for the step after the one in flight, unless that step had better wait.

        Args:
            bounds: The most that each request's work can be, whatever is accepted meanwhile.
        """
        if self._may_admit():
            return False
        # A request has one more token than it has cached.
        if all(
            work.start + 1 - len(request.result.prompt_token_ids) >= request.max_tokens
            for request, work in bounds
        ):
            return False
        # Near the limit, how many drafts fit depends on the true start.
        if any(work.start + work.num_rows >= self._table.max_seq_len for _, work in bounds):
            return False
        pages, lookahead = self._cache.pages, self._table.needs.lookahead_cells
        cells = [(work.slot, work.start + work.num_rows + lookahead) for _, work in bounds]
        if sum(pages.missing(*wanted) for wanted in cells) > pages.free_pages:
            return False
        return all(self._cache.reserve(*wanted) for wanted in cells)

    def retire(self) -> None:
        """Offers the pages that are now final, and frees the requests that have ended."""
        for request in self.running[:]:
            if self._prefix_lookahead is not None and request.result.finish_reason != "error":
                final_cells = request.cached - request.backlog - self._prefix_lookahead
                known = len(request.page_keys)
                extend_page_keys(
                    request.page_keys, request.tokens, final_cells, self._prefix_lookahead
                )
                for index in range(known, len(request.page_keys)):
                    self._cache.pages.publish(request.slot, index, request.page_keys[index])
            if request.result.finish_reason:
                self._evict(request)
        self._drop_aborted()

    def restart(self) -> None:
        """Trusts nothing but the requests' tokens: each will prefill all that it has again."""
        waiting = set(self.waiting)
        self.waiting.extendleft(one for one in reversed(self.running) if one not in waiting)
        self.running, self._short_of_pages = [], None
        self._cache.reset()
        for slot in range(self._table.padding_slot):
            self._table.release(slot)

    def _may_admit(self) -> bool:
        has_slot = len(self.running) < self._table.padding_slot
        return has_slot and bool(self.waiting) and self.waiting[0] is not self._short_of_pages

    def _admit(self) -> bool:
        self._drop_aborted()
        if not self._may_admit():
            return False
        request = self.waiting[0]
        taken = {request.slot for request in self.running}
        slot = next(slot for slot in range(self._table.padding_slot) if slot not in taken)
        keys: list[bytes] = []
        if self._prefix_lookahead is not None:
            # The last token is always run, for its logits.
            extend_page_keys(keys, request.tokens, len(request.tokens) - 1, self._prefix_lookahead)
        cells = len(request.tokens) + self._table.needs.lookahead_cells
        with ExitStack() as on_failure:
            on_failure.callback(self._cache.release, slot)
            cached = self._cache.pages.reuse_prefix(slot, keys)
            # A page to spare for each running request saves a newcomer from instant preemption.
            if not self._cache.reserve(slot, cells, spare_pages=len(self.running)):
                self._short_of_pages = request
                return False
            self._table.admit(
                slot,
                request.result.prompt_token_ids,
                request.params,
                eos_token_ids=self._eos_tokens,
                output=request.result.token_ids,
                cached=cached,
            )
            on_failure.pop_all()
        request.begin(slot, cached, keys[: cached // PAGE_SIZE])
        self.running.append(request)
        self.waiting.popleft()
        return True

    def _make_room(self, request: Request, cells: int) -> bool:
        """Preempts younger requests until this one's cells fit; false if it had to go itself."""
        while not self._cache.reserve(request.slot, cells + self._table.needs.lookahead_cells):
            youngest = self.running[-1]
            self._evict(youngest)
            self.waiting.appendleft(youngest)
            youngest.result.stats.preemptions += 1
            if youngest is request:
                return False
        return True

    def _evict(self, request: Request) -> None:
        self._table.release(request.slot)
        self._cache.release(request.slot)
        self.running.remove(request)
        self._short_of_pages = None

    def _drop_aborted(self) -> None:
        while self.waiting and self.waiting[0].result.finish_reason:
            self.waiting.popleft()
