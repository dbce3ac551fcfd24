"""Values that ordinary code makes: in state, in what the model is sent, and in verdicts."""

import dataclasses
import datetime
import enum
import json
import pickle
import re
from collections import Counter, deque
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, create_model
from starlette.testclient import TestClient

from gym_adapters import Resources, Rollouts
from gym_adapters.asgi import resources_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.environments.values import (
    dump_exported,
    dump_state,
    load_exported,
    load_state,
    plain_verdict,
    tool_output,
)
from gym_adapters.rows import check_rows
from gym_core import Conversation, InputError, ModelRequest, items
from support.chat_server import completion
from support.command import write_jsonl
from support.harness import row

NAME = b"caf\xe9".decode(errors="surrogateescape")


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    height: float


class Inner(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)
    score: float
    colour: Colour = Colour.RED
    day: datetime.date = datetime.date(2020, 1, 2)


def state_with(kind, value):
    model = create_model("State", __config__=ConfigDict(arbitrary_types_allowed=True), kept=(kind, ...), other=(int, 1))
    return model.model_construct(kept=value), model


def spelled(value):
    """Tells a NumPy scalar from a plain one, under any NumPy."""
    return pickle.dumps(value) if isinstance(value, np.ndarray | np.generic) else repr(value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (int, np.int64(6)),
        (int, np.uint64(2**64 - 1)),
        (float, np.float32(0.1)),
        (float, np.float64("nan")),
        (bool, np.True_),
        (Literal[1, 2], np.int8(2)),
        (np.float32, np.float32(2)),
        (str, np.str_("a")),
        (Any, np.datetime64("2020-01-02")),
        (np.ndarray, np.arange(6, dtype="i1").reshape(2, 3)),
        (np.ndarray | None, np.asfortranarray([[0.1, np.inf], [np.nan, -0.0]], "f2")),
        (np.ndarray, np.zeros((0, 3), [("a", "u2"), ("b", "U3")])),
        (list[float], np.ones(2)),
        (list[np.ndarray], [np.array([[1, "a"], [None, (2,)]], object)]),
        (dict[tuple[int, int], list[float]], {(np.int64(1), 2): [np.float32(1), float("inf")]}),
        (Counter[int], Counter([np.int8(1)])),
        (set[int], {np.int64(1)}),
        (deque[Point], deque([Point(np.int32(1), 2.0)])),
        (list[Cell], [Cell(np.float16(1))]),
        (Inner, Inner.model_construct(score=np.float32(0.5))),
        (str, NAME),
        (dict[str, str], {NAME: "\ud83d\ude00"}),
        (Path, Path(NAME)),
        (bytes, b"\xff\0"),
        (dict[str, Any], {"a": [b"text", bytearray(b"\xff"), ["bytes", "AA=="]]}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_state_comes_back_exactly(kind, value):
    state, model = state_with(kind, value)
    saved, _ = dump_state(state, model)
    json.dumps(json.loads(saved), ensure_ascii=False, allow_nan=False).encode()  # Any store can carry it.
    assert spelled(load_state(saved, model).kept) == spelled(value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Any, object()),
        (Any, np.random.default_rng()),
        (np.ndarray, np.ma.array([1])),
        (str, b"\xff"),
        (Any, [b"", Cell(1)]),
    ],
    ids=["object", "generator", "masked", "bytes for text", "untyped dataclass"],
)
def test_state_that_cannot_be_saved_names_its_field(kind, value):
    with pytest.raises(TypeError, match=r"state\.kept"):
        dump_state(*state_with(kind, value))


def test_exported_values_come_back_exactly():
    exported = {"grid": np.eye(2, dtype="f4"), "name": NAME, "raw": b"\xff"}
    assert repr(load_exported(dump_exported(exported))) == repr(exported)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({np.int64(1): np.float32(0.5), "grid": np.eye(1, dtype=bool)}, {"1": 0.5, "grid": [[True]]}),
        ({NAME: [b"caf\xe9", Path(NAME), np.array([NAME])]}, {"caf\ufffd": ["caf\ufffd", "caf\ufffd", ["caf\ufffd"]]}),
        ([Cell(NAME), state_with(bytes, b"\xff")[0]], [{"height": "caf\ufffd"}, {"kept": "\ufffd", "other": 1}]),
    ],
    ids=["numpy", "text", "models"],
)
def test_results_and_verdicts_become_plain_json(value, expected):
    assert json.loads(tool_output(value)) == expected
    assert plain_verdict({"reward": np.float32(1), "seen": value}) == {"reward": 1.0, "seen": expected}


class Plain(Resources):
    def verify(self, response):
        return self.task["sizes"][1]


def test_submitted_row_may_hold_numpy_values():
    request = {"input": np.array([{"role": "user", "content": "Go."}]), "max_output_tokens": np.float64(64)}
    with Rollouts(Plain, ScriptedEngine(), journal=None) as rollouts:
        rollouts.submit({"responses_create_params": request, "sizes": np.arange(2), "absent": np.float64("nan")})
        [group] = rollouts.take()
    assert (group.outcomes[0].reward, group.row["sizes"], group.row["absent"]) == (1.0, [0, 1], None)


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ('{"a": 1}', '{"a": 1}'),
        (" ", "{}"),
        ('{"a": "hill}', r'{"_":"{\"a\": \"hill}"}'),
        ("[1]", '{"_":"[1]"}'),
        ('{"a": NaN}', r'{"_":"{\"a\": NaN}"}'),
        (r'{"a": "\ud83d"}', '{"a":"\ufffd"}'),
    ],
)
def test_model_is_sent_arguments_that_spell_an_object(written, sent):
    conversation = Conversation([items.function_call("look", written, "c")])
    assert ModelRequest(conversation).messages[0]["tool_calls"][0]["function"]["arguments"] == sent
    assert conversation.to_chat()[0]["tool_calls"][0]["function"]["arguments"] == written


FILES = """
import numpy as np
from pydantic import BaseModel, ConfigDict
from gym_adapters import Resources, tool

class State(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    name: str = "caf\\udce9"
    raw: bytes = b"\\xff"
    grid: np.ndarray = np.zeros(2, "f4")

class Files(Resources):
    checkpoint_mode = "exported"
    state: State

    def seed(self):
        return self.state.name

    @tool
    def look(self):
        self.state.grid += 1
        return self.state.name

    def verify(self, response):
        return {"reward": self.state.grid.mean(), "seen": [self.state.name, self.state.raw, self.state.grid]}
"""


@pytest.mark.parametrize("where", ["in process", "isolated", "served"])
def test_strict_server_takes_every_turn(gym, chat_server, where):
    def reply(body):
        turns = [message for message in body["messages"] if message["role"] == "assistant"]
        if len(turns) == 2:
            return completion("Done.")
        function = {"name": "look", "arguments": "" if turns else '{"a": '}
        return completion({"tool_calls": [{"id": f"c{len(turns)}", "function": function}]})

    chat_server.reply = reply
    (gym.folder / "files.py").write_text(FILES)
    write_jsonl(gym.folder / "rows.jsonl", [row()])
    flags, env = ["--environment", "files.py:Files", *(["--isolate"] if where == "isolated" else [])], {}
    if where == "served":
        env = {"GYM_CONTROL_TOKEN": "secret"}
        server = gym.start("serve", "resources", "files.py:Files", "--port", 0, "--checkpoint-root", ".", env=env)
        flags = ["--resources-url", re.search(r"http://[\d.:]+", server.stderr.readline())[0]]
    model = ["--engine", "openai", "--model-url", chat_server.url]
    gym("eval", "run", *flags, *model, "--input", "rows.jsonl", "--output", "out.jsonl", env=env)

    messages = chat_server.requests[-1]["messages"]
    json.dumps(messages, ensure_ascii=False).encode()
    sent = [json.loads(call["function"]["arguments"]) for each in messages for call in each.get("tool_calls", [])]
    assert sent == [{"_": '{"a": '}, {}]
    refused, seen = (each["content"] for each in messages if each["role"] == "tool")
    assert "Invalid tool call arguments" in refused
    assert seen == "caf\ufffd"
    [result] = gym.rows()
    assert (result["reward"], result["seen"]) == (1.0, ["caf\ufffd", "\ufffd", [1.0, 1.0]])
    assert [item["arguments"] for item in result["response"]["output"] if "arguments" in item] == ['{"a": ', ""]


def test_request_or_row_of_too_many_values_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_MAX_MIB", "1")
    crowded = row() | {"notes": [[]] * 100_000}
    with TestClient(resources_app(Plain)) as client:
        assert client.post("/seed_session", json=row() | {"notes": "[]," * 300_000}).status_code == 200
        refused = client.post("/seed_session", json=crowded)
    assert (refused.status_code, "GYM_MAX_MIB" in refused.text) == (413, True)
    with pytest.raises(InputError, match="line 1: made of so many values"):
        check_rows(write_jsonl(tmp_path / "rows.jsonl", [crowded]), lambda row: None)
