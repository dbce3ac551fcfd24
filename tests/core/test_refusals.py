"""A wrong argument or file is refused with its cause."""

import pytest

from gym_core import Call, CaptureLedger, Checkpoint, Controller, Conversation, GymError
from gym_core.dialects.chat_completions import ChatCompletions
from gym_core.manifest.documents import read_mapping
from gym_core.manifest.prompts import Prompt
from gym_core.manifest.scaffold import Scaffold
from gym_core.rollout.boundary import records_in
from gym_core.rollout.weights import Weights
from gym_core.staging import digests
from gym_core.staging.record_store import RecordStore
from gym_core.testing import simulate
from support.participants import Server


def prompt(text):
    return Prompt.read(read_mapping(text, "prompt.yaml"), text)


ENTRY = {"model_call_id": "c", "prompt_token_ids": [1], "generation_token_ids": [2], "generation_log_probs": [0.0]}
REFUSALS = {
    "whole number, a string or None": lambda: Call("a", generated=[1], logprobs=[0], versions=[(0, 1, 1.5)]),
    "do not cover": lambda: Call("a", generated=[1, 2], logprobs=[0, 0], versions=[(1, 2, 1)]),
    "needs a string as its id": lambda: Call(""),
    "can have no tokens": lambda: Call("a", prompt=[1], untrainable="why"),
    "no call 'c'": lambda: CaptureLedger().tokens("a", "c"),
    "Expected a list of keys": lambda: CaptureLedger().retire("abc"),
    "Add `response.output`": lambda: Conversation("Hi") + {"object": "response"},
    "top_k must be": lambda: ChatCompletions().parse({"messages": [{"role": "user", "content": "Hi"}], "top_k": 0.5}),
    "knows no participant": lambda: Controller([]).renew("c", now=0, timeout=1),
    "Answer each once": lambda: Controller(["a"]).discover().answer([]),
    "Did you mean 'prepare'": lambda: Server().gate.handle("prepair", {}),
    "merges only mappings": lambda: read_mapping("a: {<<: 5}", "file.yaml"),
    "must be text": lambda: prompt("user: [a]"),
    "brace without its partner": lambda: prompt("user: '{a'"),
    "does more than show": lambda: prompt("user: '{a.__class__}'"),
    "does not fit the row": lambda: prompt("user: '{a:d}'").applied_to({"a": "text"}),
    "whole number from 0": lambda: Weights(version=-1),
    "'mask' or 'restart'": lambda: Weights(on_stale="drop"),
    "Give max_staleness too": lambda: Weights(on_stale="mask").continuing(None),
    "Give their version too": lambda: Weights(max_staleness=1).continuing(None),
    "is a whole number, not '2'": lambda: Weights().advanced("2"),
    "cannot go back to 1": lambda: Weights(2).advanced(1),
    "nested more than 100": lambda: read_mapping("a: " + "[" * 101 + "]" * 101, "file.yaml"),
    "The entry lacks": lambda: RecordStore().put("a", {}),
    "stored with other content": lambda: [(store := RecordStore()).put("a", ENTRY), store.put("a", ENTRY | {"x": 1})],
    "is not a digest": lambda: digests.chain_hash("abcd", [1]),
    "no participant's folder": lambda: Checkpoint.from_folders([], {}.get),
    "Another kind of server wrote": lambda: records_in({"turns": 2}),
    "which is the stock one": lambda: Scaffold("environment", "simple", "custom-gym-agent-loop").files(),
    "The seed is 'x'": lambda: simulate("x"),
}


@pytest.mark.parametrize("said", REFUSALS)
def test_the_cause_is_named(said):
    with pytest.raises(GymError, match=said):
        REFUSALS[said]()
