"""Acts at a chosen moment of a run, so that a test needs no timing."""

from contextlib import contextmanager

from llmconv.events import Listener, listening


@contextmanager
def when(said, act):
    """Calls `act` once, at the first note, warning or task of llmconv's that starts with `said`."""
    waiting = [act]

    class Cue(Listener):
        def note(self, message):
            if message.startswith(said) and waiting:
                waiting.pop()()

        warn = note

        def task(self, label, total):
            self.note(label)
            return super().task(label, total)

    with listening(Cue()):
        yield
    assert not waiting, f"llmconv never said {said!r}"
