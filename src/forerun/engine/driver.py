"""Sharing one `EngineCore` between threads, whose requests then share its batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from threading import get_ident

import torch

from forerun.engine.core import EngineCore
from forerun.engine.request import Request
from forerun.engine.results import Generation


@contextmanager
def default_modes() -> Iterator[None]:
    """Sets aside the calling thread's grad, inference and autocast modes."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as modes:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                modes.enter_context(torch.autocast(device_type, enabled=False))
        yield


@dataclass(eq=False)
class _Caller:
    """One call into the driver.

    Attributes:
        is_done: Whether it has what it came for. Any thread may ask.
        is_urgent: Whether steps give way to it.
        bell: Rung when it should look again. A put never blocks, even in a finalizer.
    """

    is_done: Callable[[], bool] = lambda: False
    is_urgent: bool = False
    thread: int = field(default_factory=get_ident)
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Driver:
    """Has no thread of its own: one waiting caller at a time has the turn, and steps for all.

    Only that caller touches the core or a request. The others post their new requests and aborts,
    which it applies between steps. So a finalizer that runs in mid-step changes nothing under it.

    Args:
        catch_up_weights: Takes up what others have written to the weights, and says if they have.
    """

    def __init__(self, core: EngineCore, catch_up_weights: Callable[[], bool]) -> None:
        self._core, self._catch_up_weights = core, catch_up_weights
        device = core.table.device
        # The current stream and device are each thread's own, but steps must run in order.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # A request is one to add, and a result one to abort.
        self._posted: deque[Request | Generation] = deque()
        self._unfinished: dict[Generation, Request] = {}
        self._callers: set[_Caller] = set()
        # `setdefault` takes the turn and notes for whom at once. An interrupt can part a lock's
        # `acquire` from the record of it.
        self._turn: dict[str, _Caller] = {}
        self._is_torn = False
        self._steps = 0
        self._adder = get_ident()

    @property
    def has_work(self) -> bool:
        return bool(self._posted or self._unfinished)

    def add(self, requests: Iterable[Request]) -> None:
        if self._core.table.ranks is not None and self.has_work and self._adder != get_ident():
            raise RuntimeError(
                "with tensor_parallel, all ranks must see the same calls in the same order, so "
                "only one thread at a time may have requests"
            )
        self._adder = get_ident()
        self._posted.extend(requests)

    def abort(self, results: Iterable[Generation], *, wait: bool) -> None:
        """Ends requests: now, or after the step that is running.

        Args:
            wait: Whether to return only then, unless that step is this thread's own.
        """
        unfinished = [result for result in results if result.finish_reason is None]
        self._posted.extend(unfinished)
        if unfinished and wait and not self._is_in_turn:
            self.between_steps(lambda: None)
        elif unfinished:
            self._call(_Caller(), lambda caller: None)

    def step(self) -> None:
        """Returns once a further step has ended, whichever thread ran it."""
        steps = self._steps
        self.run_until(lambda: self._steps > steps)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Runs steps, or waits for another thread's. What a step raises, its own thread gets."""
        self._refuse_reentry()
        self._call(_Caller(is_done), self._step_or_wait)

    def between_steps(self, action: Callable[[], None]) -> None:
        """Runs `action` as soon as no step is running, and starts none meanwhile."""

        def wait_and_act(caller: _Caller) -> None:
            while not self._take_turn(caller):
                caller.bell.get()
            if self._stream is not None:
                self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            with self._engine_modes():
                self._catch_up()
                self._change(action)
            if self._stream is not None:
                torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

        self._refuse_reentry()
        self._call(_Caller(is_urgent=True), wait_and_act)

    def _call(self, caller: _Caller, body: Callable[[_Caller], None]) -> None:
        # Not `finally`, since an interrupt can land in the leaving too.
        try:
            self._callers.add(caller)
            body(caller)
            self._leave(caller)
            # Whoever posted while this caller had the turn may have gone.
            while self._posted and self._take_turn(caller):
                with self._engine_modes():
                    self._catch_up()
                self._leave(caller)
        except BaseException:
            self._leave(caller)
            self._ring_all()
            raise

    def _step_or_wait(self, caller: _Caller) -> None:
        while not caller.is_done():
            if self._must_give_way or not self._take_turn(caller):
                caller.bell.get()
                continue
            with self._engine_modes():
                self._catch_up()
                while not caller.is_done() and not self._must_give_way:
                    self._change(self._follow_weights)
                    self._change(self._core.step)
                    self._catch_up()
                    self._steps += 1
                    for other in self._callers.copy():
                        if other.is_done():
                            other.bell.put(None)
            self._end_turn(caller)

    def _catch_up(self) -> None:
        if self._is_torn:
            self._recover()
        if self._posted:
            self._change(self._apply_posted)

    def _follow_weights(self) -> None:
        if self._catch_up_weights():
            self._core.restart()

    def _change(self, change: Callable[[], None]) -> None:
        """If `change` stops midway, the next turn begins by recovering."""
        self._is_torn = True
        try:
            change()
        except torch.OutOfMemoryError:
            # A step that runs out of memory has changed nothing.
            self._is_torn = change != self._core.step
            raise
        self._is_torn = False

    def _apply_posted(self) -> None:
        has_aborted = False
        while self._posted:
            # It is taken off last, so an interrupt makes it count again and never loses it.
            item = self._posted[0]
            if isinstance(item, Generation):
                if item in self._unfinished:
                    self._unfinished[item].finish("abort")
                    has_aborted = True
            elif item.result not in self._unfinished:
                item.on_finish = partial(self._unfinished.pop, item.result, None)
                self._unfinished[item.result] = item
                self._core.add(item)
            self._posted.popleft()
        if has_aborted:
            self._core.retire()

    def _recover(self) -> None:
        """Trusts nothing but each request's tokens."""
        self._core.restart()
        # A request may have been between the two queues.
        self._core.scheduler.waiting.clear()
        for request in list(self._unfinished.values()):
            request.recover()
            if request.result.finish_reason is None:
                self._core.add(request)
        self._is_torn = False

    @contextmanager
    def _engine_modes(self) -> Iterator[None]:
        with default_modes(), ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    @property
    def _must_give_way(self) -> bool:
        return any(caller.is_urgent for caller in self._callers.copy())

    @property
    def _is_in_turn(self) -> bool:
        holder = self._turn.get("holder")
        return holder is not None and holder.thread == get_ident()

    def _refuse_reentry(self) -> None:
        if self._is_in_turn:
            raise RuntimeError("a token_mask, hook or worker can't wait for the LLM that runs it")

    def _take_turn(self, caller: _Caller) -> bool:
        return self._turn.setdefault("holder", caller) is caller

    def _end_turn(self, caller: _Caller) -> None:
        if self._turn.get("holder") is caller:
            self._turn.clear()
            self._ring_all()

    def _leave(self, caller: _Caller) -> None:
        self._callers.discard(caller)
        self._end_turn(caller)

    def _ring_all(self) -> None:
        for caller in self._callers.copy():
            caller.bell.put(None)
