"""Which slot holds which pages, and which free pages still hold a known prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

PAGE_SIZE = 16
# Page 0 belongs to no request. Dummy runs, and the requests that pad a graph's batch, write there.
RESERVED_PAGES = 1


def pages_for(cells: int) -> int:
    return -(-cells // PAGE_SIZE)


def extend_page_keys(keys: list[bytes], tokens: Sequence[int], limit: int, lookahead: int) -> None:
    """Adds the keys of the pages that lie within the first `limit` cells.

    A key covers all tokens up to `lookahead` past its page, since a drafter's cells depend on
    those too.
    """
    for page in range(len(keys), min(limit, len(tokens) - lookahead) // PAGE_SIZE):
        covered = array("q", tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE + lookahead])
        keys.append(hashlib.sha256((keys[-1] if keys else b"") + covered.tobytes()).digest())


class PagePool:
    """Hands out pages. One that is published is shared by all requests with the same prefix.

    Args:
        max_idle: While more pages than this hold prefixes that no request uses, the oldest is taken
            before a blank one. On a CPU, a page takes memory from its first use on.
    """

    def __init__(self, num_pages: int, num_slots: int, max_idle: int | None = None) -> None:
        self._num_pages, self._num_slots = num_pages, num_slots
        self._max_idle = num_pages if max_idle is None else max_idle
        self.reset()

    def reset(self) -> None:
        """Frees every page, and forgets every prefix."""
        self.owned: list[list[int]] = [[] for _ in range(self._num_slots)]
        # Low pages go first, so that memory that is never needed is never touched.
        self._blank = list(reversed(range(RESERVED_PAGES, self._num_pages)))
        self._users = [0] * self._num_pages
        self._pages_by_key: dict[bytes, int] = {}
        self._keys_by_page: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but unused, oldest first

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._idle)

    def reuse_prefix(self, slot: int, keys: Sequence[bytes]) -> int:
        """Gives an empty slot the longest known run of `keys`, and returns its number of cells."""
        for key in keys:
            if (page := self._pages_by_key.get(key)) is None:
                break
            self._take(slot, page)
        return len(self.owned[slot]) * PAGE_SIZE

    def missing(self, slot: int, cells: int) -> int:
        """How many more pages a slot needs for that many cells."""
        return max(pages_for(cells) - len(self.owned[slot]), 0)

    def grow(self, slot: int, cells: int, spare_pages: int = 0) -> bool:
        """Grows a slot to that many cells, unless that leaves fewer than `spare_pages` free."""
        missing = self.missing(slot, cells)
        if missing + spare_pages > self.free_pages:
            return False
        for _ in range(missing):
            takes_blank = self._blank and len(self._idle) <= self._max_idle
            page = self._blank.pop() if takes_blank else next(iter(self._idle))
            if page in self._keys_by_page:
                del self._pages_by_key[self._keys_by_page.pop(page)]
            self._take(slot, page)
        return True

    def publish(self, slot: int, index: int, key: bytes) -> None:
        """Offers one of a slot's pages, which no step will write to again."""
        if key not in self._pages_by_key:
            page = self.owned[slot][index]
            self._pages_by_key[key], self._keys_by_page[page] = page, key

    def release(self, slot: int) -> None:
        pages, self.owned[slot] = self.owned[slot], []
        # In reverse, so that a prefix outlives the pages that continue it.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _take(self, slot: int, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1
        self.owned[slot].append(page)
