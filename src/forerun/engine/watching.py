"""Watching the steps of an engine that any thread may run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident

from forerun.engine.driver import Driver
from forerun.host import RequestUpdate
from forerun.speculator import Speculator


@contextmanager
def watch_steps(
    driver: Driver,
    speculator: Speculator,
    watcher: Callable[[RequestUpdate], object],
    hidden_states: bool,
) -> Iterator[None]:
    """`Speculator.watch` for whole steps. What `watcher` raises, only this thread gets."""
    thread = get_ident()
    errors: list[Exception] = []

    def guarded(update: RequestUpdate) -> None:
        if get_ident() == thread:
            watcher(update)
        elif not errors:
            try:
                watcher(update)
            except Exception as error:
                errors.append(error)

    watching = ExitStack()
    try:
        driver.between_steps(
            lambda: watching.enter_context(speculator.watch(guarded, hidden_states))
        )
        yield
    finally:
        driver.between_steps(watching.close)
    if errors:
        raise errors[0]
