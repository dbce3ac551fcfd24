"""What is kept of a rollout that failed: its task, and the steps that its last attempt took.

It is worked out only once the rollout has failed, from the replies that the attempt was given. The journal has no
requests, so a tool's reply finds its call by the request's digest. What the agent has added itself, such as a hint or
the outputs of a harness's own tools, is taken from its latest prompt and from what it returned.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from gym_core import items, tool_results
from gym_core.answers import with_reasoning_apart
from gym_core.identity import digest
from gym_core.items import Item
from gym_core.rollout.actions import CallTool, request_of
from gym_core.rollout.notes import reply_and_notes
from gym_core.rollout.step import Step, StepKind

BY_AGENT = "_gym_by_agent"
"""Marks a tool call that the model did not make."""

Given = Iterable[tuple[Step, Any]]
"""An attempt's steps with their replies, in the order in which it got them."""


def items_of(given: Given, own_calls: Sequence[CallTool]) -> list[Item]:
    """`own_calls` are those that the agent made without passing on a call of the model's."""
    said: list[Item] = []
    unanswered: dict[str, list[str]] = {}
    by_digest = {digest(*request_of(call)): call for call in own_calls}
    for number, (step, whole) in enumerate(given):
        reply, _ = reply_and_notes(whole) if step.kind.in_session else (whole, None)
        if step.kind is StepKind.MODEL:
            said += reply["output"]
            unanswered |= _calls_in(reply["output"])
        elif step.kind is StepKind.TOOL and isinstance(reply, str):
            call_id = f"agent_{number}"
            if waiting := unanswered.get(step.digest):
                call_id = waiting.pop(0)
            elif call := by_digest.get(step.digest):
                said.append(items.function_call(call.name, call.arguments, call_id) | {BY_AGENT: True})
            said.append(items.function_call_output(call_id, tool_results.output_of(reply)))
        elif step.kind is StepKind.TOOL and isinstance(reply, dict):  # An agent server's whole response.
            said += [item for item in reply["output"] if isinstance(item, dict)]
        elif step.kind in (StepKind.SEED, StepKind.RESPOND):
            said += _observed(reply[0] if step.kind is StepKind.RESPOND else reply)
    return with_reasoning_apart(said)


def with_additions(said: list[Item], conversation: Sequence[Item], prompt: Sequence[Item]) -> list[Item]:
    """Each item that only `conversation` has goes before the one that follows it there. The `prompt` is left out."""
    places: dict[str, list[int]] = {}
    for place, item in enumerate(said):
        places.setdefault(_meaning(item), []).append(place)
    of_the_prompt = [_meaning(item) for item in with_reasoning_apart(prompt)]
    before: dict[int, list[Item]] = {}
    added: list[Item] = []
    for item in with_reasoning_apart(conversation):
        meaning = _meaning(item)
        if meaning in of_the_prompt:
            of_the_prompt.remove(meaning)
        elif places.get(meaning):
            before[places[meaning].pop(0)], added = added, []
        else:
            added.append(item)
    merged = [each for place, item in enumerate(said) for each in (*before.get(place, ()), item)]
    return merged + added


def _calls_in(output: list[Item]) -> dict[str, list[str]]:
    """The ids of a reply's tool calls, by the digest that each has as a step."""
    found: dict[str, list[str]] = {}
    for item in output:
        if item.get("type") == "function_call":
            request = digest(item["name"], items.parsed_arguments(item["arguments"]))
            found.setdefault(request, []).append(item["call_id"])
    return found


def _observed(observation: Any) -> list[Item]:
    if isinstance(observation, list):
        return observation
    return [items.user_message(observation)] if observation else []


def _meaning(item: Item) -> str:
    return digest(items.meaning_of(item))
