"""Test suites to subclass, under a name that pytest collects."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import anyio
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gym_core.capture.draft import Draft, envelope_digest, find_parent
from gym_core.capture.tree import CallTree
from gym_core.conversation import Conversation
from gym_core.model_call import ModelReply, ModelRequest, Response
from gym_core.records import Change, Delete, Put
from gym_core.testing import strategies

_paths = count()


class StoreContract:
    """For a store of the core's `Put` and `Delete` changes, with `write(changes)`, `read(owner)` and `close()`."""

    def open(self, path: Any) -> Any:
        """The store at this `pathlib.Path`, with all that was written to it before."""
        raise NotImplementedError

    @settings(max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
    @given(batches=st.lists(st.lists(strategies.changes(), max_size=5), max_size=5), reopens=st.booleans())
    def test_changes_apply_in_order_and_last(self, tmp_path: Any, batches: list[list[Change]], reopens: bool) -> None:
        path = tmp_path / f"store{next(_paths)}"
        expected = dict[str, dict[str, bytes]]()
        store = self.open(path)
        try:
            for batch in batches:
                store.write(batch)
                for change in batch:
                    slots = expected.setdefault(change.owner, {})
                    if isinstance(change, Put):
                        slots[change.slot] = change.body
                    else:
                        expected[change.owner] = {k: v for k, v in slots.items() if change.slot not in (None, k)}
                if reopens:
                    store.close()
                    store = self.open(path)
                found = {owner: store.read(owner) for owner in expected}
                assert found == expected, f"It holds {found}, and should hold {expected}."
        finally:
            store.close()

    def test_a_batch_that_breaks_off_leaves_nothing(self, tmp_path: Any) -> None:
        def broken() -> Iterable[Change]:
            yield Delete("a")
            yield Put("b", "slot", b"new")
            raise InterruptedError

        store = self.open(tmp_path / "store")
        store.write([Put("a", "slot", b"old")])
        with pytest.raises(InterruptedError):
            store.write(broken())
        for _ in range(2):
            found = store.read("a"), store.read("b")
            assert found == ({"slot": b"old"}, {}), f"Part of the broken batch shows: {found}."
            store.write([Put("c", "slot", b"next")])
            store.close()
            store = self.open(tmp_path / "store")
        store.close()

    def test_large_bodies_and_many_records(self, tmp_path: Any) -> None:
        records = {f"step/{number}": b"" for number in range(2000)} | {"state": bytes(range(256)) * 20_000}
        store = self.open(tmp_path / "store")
        store.write([Put("a", slot, body) for slot, body in records.items()])
        assert store.read("a") == records
        store.close()


@pytest.mark.anyio
class EngineContract:
    """For an `Engine` whose model answers a plain question with some text."""

    def make(self) -> Any:
        raise NotImplementedError

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    async def test_settings_are_the_same_at_each_start(self) -> None:
        async with self._opened() as (_, first), self._opened() as (_, second):
            assert first == second, "open() must return the same settings, or no run could continue"

    async def test_calls_run_side_by_side_and_give_responses(self) -> None:
        async def ask(seed: int) -> None:
            responses.append(await _answer(engine, _request(Conversation("Say a word."), seed)))

        responses: list[Response] = []
        async with self._opened() as (engine, _), anyio.create_task_group() as tasks:
            for seed in range(4):
                tasks.start_soon(ask, seed)
        assert all(response.output for response in responses)

    async def test_it_serves_after_a_cancelled_call(self) -> None:
        async with self._opened() as (engine, _):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_answer, engine, _request(Conversation("Tell a story.")))
                await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
            assert (await _answer(engine, _request(Conversation("Say a word.")))).output

    async def test_tokens_are_as_it_declares(self) -> None:
        """With `gives_token_ids`, two turns give rows that train on every sampled token once."""
        tree, conversation = CallTree(), Conversation("Say a word.")
        async with self._opened() as (engine, _):
            for turn in range(2):
                request = _request(conversation, turn, tree)
                response = await _answer(engine, request)
                call = request.draft.seal(f"call{turn}", conversation, request.params, response.output)
                assert call and bool(call.untrainable) != getattr(engine, "gives_token_ids", False), call
                tree.add(call)
                conversation = conversation + response.output + "Say another."
        trained = sum(sum(row.token_mask) for row in tree.rows("rollout", 0.0))
        assert trained == sum(len(call.generated) for call in tree.calls.values())

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[Any, Any]]:
        engine = self.make()
        try:
            yield engine, await engine.open()
        finally:
            await engine.aclose()


def _request(conversation: Conversation, seed: int = 0, tree: CallTree | None = None) -> ModelRequest:
    params, tree = {"max_output_tokens": 16}, tree or CallTree()
    draft = Draft(tree, find_parent(tree, conversation, envelope_digest(params), tree.calls))
    return ModelRequest(conversation, params, seed, "rollout", f"key{seed}", draft)


async def _answer(engine: Any, request: ModelRequest) -> Response:
    reply = await engine.generate(request)
    assert isinstance(reply, ModelReply), f"generate must return a ModelReply, not {reply!r:.80}"
    return Response.of(reply, str(request.seed))
