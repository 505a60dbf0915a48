"""Which requests run in each step: first come, first served, within the slots and the pages."""

from collections import deque

from forerun.engine.cache import PagedCache
from forerun.engine.request import Request
from forerun.host import Phase, RequestTable, Work


class Scheduler:
    """Attributes:
    running: The requests that hold a slot, oldest first.
    waiting: The rest. One that was aborted stays here until its turn comes, and is then dropped.
    """

    def __init__(
        self, table: RequestTable, cache: PagedCache, chunk_size: int, eos_tokens: tuple[int, ...]
    ) -> None:
        self._table, self._cache = table, cache
        self._chunk_size, self._eos_tokens = chunk_size, eos_tokens
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()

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
                work = Work(request.slot, Phase.DECODE, request.cached, 1 + request.waiting_drafts)
                if not self._make_room(request, work.start + work.num_rows):
                    break
            elif prompt_rows:
                remaining = request.length - request.cached
                rows = min(remaining, prompt_rows)
                prompt_rows -= rows
                phase = Phase.LAST_CHUNK if rows == remaining else Phase.CHUNK
                work = Work(request.slot, phase, request.cached, rows)
            else:
                continue
            batch.append((request, work))
        # Attention pads neighbours to a common shape, so put like with like.
        return sorted(batch, key=lambda entry: (entry[1].num_rows, entry[1].start))

    def retire(self) -> None:
        """Frees the slots and pages of the requests that have ended."""
        for request in [request for request in self.running if request.result.finish_reason]:
            self._evict(request)
        while self.waiting and self.waiting[0].result.finish_reason:
            self.waiting.popleft()

    def preempt(self) -> None:
        """Sends the youngest request back to wait. It will prefill all that it has generated."""
        request = self.running[-1]
        self._evict(request)
        self.waiting.appendleft(request)

    def _admit(self) -> bool:
        self.retire()
        if not self.waiting or len(self.running) == self._table.padding_slot:
            return False
        request = self.waiting[0]
        taken = {request.slot for request in self.running}
        slot = next(slot for slot in range(self._table.padding_slot) if slot not in taken)
        # A page to spare for each running request keeps a newcomer from being preempted at once.
        cells = request.length + self._table.needs.lookahead_cells
        if not self._cache.reserve(slot, cells, spare_pages=len(self.running)):
            return False
        result = request.result
        self._table.admit(
            slot,
            result.prompt_token_ids,
            request.params,
            eos_token_ids=self._eos_tokens,
            output=result.token_ids,
        )
        request.slot, request.cached, request.decoding, request.waiting_drafts = slot, 0, False, 0
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, request: Request, cells: int) -> bool:
        """Preempts younger requests until this one's cells fit; false if it had to go itself."""
        while not self._cache.reserve(request.slot, cells + self._table.needs.lookahead_cells):
            is_youngest = self.running[-1] is request
            self.preempt()
            if is_youngest:
                return False
        return True

    def _evict(self, request: Request) -> None:
        self._cache.release(request.slot)
        self._table.release(request.slot)
        self.running.remove(request)
