"""Reading results while they grow, perhaps in another thread's steps."""

from collections.abc import Generator, Sequence

from forerun.engine.driver import Driver
from forerun.engine.request import Request
from forerun.engine.results import Generation, StreamUpdate


def stream_updates(
    driver: Driver, requests: Sequence[Request]
) -> Generator[StreamUpdate, None, None]:
    """Runs the requests from the first `next` on. Closing the generator aborts them."""
    readers = [_Reader(request.result) for request in requests]
    try:
        driver.add(requests)
        while not all(reader.is_at_end for reader in readers):
            driver.run_until(lambda: any(reader.has_news for reader in readers))
            yield from [reader.read() for reader in readers if reader.has_news]
    finally:
        # The garbage collector may run this anywhere, so it must not wait.
        driver.abort([request.result for request in requests], wait=False)


class _Reader:
    def __init__(self, result: Generation) -> None:
        self._result = result
        self._tokens = self._pieces = 0
        self.is_at_end = False

    @property
    def has_news(self) -> bool:
        if self._result.finish_reason is None:
            return len(self._result.token_ids) > self._tokens
        return not self.is_at_end

    def read(self) -> StreamUpdate:
        # First, so that whatever came before the end is in this update.
        self.is_at_end = self._result.finish_reason is not None
        pieces = self._result.text_pieces[self._pieces :]
        tokens = self._result.token_ids[self._tokens :]
        self._pieces += len(pieces)
        self._tokens += len(tokens)
        return StreamUpdate("".join(pieces), tokens, self._result)
