"""Warnings, notes and progress. They go to the `llmconv` logger unless a listener is set."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Advance = Callable[[float], None]

_log = logging.getLogger("llmconv")


class Listener:
    def warn(self, message: str) -> None:
        _log.warning(message)

    def note(self, message: str) -> None:
        _log.info(message)

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        _log.info(label)
        yield lambda amount: None


class Silent(Listener):
    def warn(self, message: str) -> None:
        pass

    def note(self, message: str) -> None:
        pass


_LOGGING = Listener()
_listener: ContextVar[Listener] = ContextVar("listener", default=_LOGGING)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


@contextmanager
def remembering_warnings() -> Iterator[None]:
    token = _warnings.set([])
    try:
        yield
    finally:
        _warnings.reset(token)


def warnings_so_far() -> tuple[str, ...]:
    return tuple(dict.fromkeys(_warnings.get() or ()))


def warn(message: str) -> None:
    if (kept := _warnings.get()) is not None and not isinstance(_listener.get(), Silent):
        kept.append(message)
    _listener.get().warn(message)


def note(message: str) -> None:
    _listener.get().note(message)


@contextmanager
def task(label: str, total: float) -> Iterator[Advance]:
    with _listener.get().task(label, total) as advance:
        yield advance
