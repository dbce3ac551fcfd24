"""An operation that needs the outside world, run without touching it."""

from collections.abc import Callable, Generator, Sequence
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from gym_core.errors import InputError

_Args = ParamSpec("_Args")
_Call = TypeVar("_Call")
_Result = TypeVar("_Result")

Rounds = Generator[list[_Call], list[Any], _Result]


class Exchange(Generic[_Call, _Result]):
    """While it has `calls`, make them, side by side if you like, and `answer` with what each returned or raised.

    An operation that fails raises from `answer`, or at once if it needs no call to tell.
    """

    result: _Result
    """Set when no calls are left."""

    def __init__(self, rounds: Rounds[_Call, _Result]) -> None:
        self.calls: list[_Call] = []
        self._rounds = rounds
        self._advance(None)

    def answer(self, replies: Sequence[Any]) -> None:
        if not self.calls or len(replies) != len(self.calls):
            raise InputError(f"{len(self.calls)} calls are waiting, not {len(replies)}. Answer each once, in order.")
        self._advance(list(replies))

    def run(self, send: Callable[[_Call], Any]) -> _Result:
        """Make the calls one after another."""
        while self.calls:
            self.answer([_outcome_of(send, call) for call in self.calls])
        return self.result

    def _advance(self, replies: Any) -> None:
        self.calls = []
        try:
            while not self.calls:
                self.calls, replies = self._rounds.send(replies), []
        except StopIteration as end:
            self.result = end.value


def exchange(rounds: Callable[_Args, Rounds[_Call, _Result]]) -> Callable[_Args, Exchange[_Call, _Result]]:
    """Make a generator of rounds into a function that begins its `Exchange`."""
    return wraps(rounds)(lambda *args, **kwargs: Exchange(rounds(*args, **kwargs)))


def _outcome_of(send: Callable[[_Call], Any], call: _Call) -> Any:
    try:
        return send(call)
    except Exception as error:
        return error
