"""An inference worker as NeMo RL's is described: it stages each call's tokens, and cuts running ones on request."""

import json
import threading

from gym_core import staging
from support.command import CAPTURE_TOKEN
from support.http_server import JsonServer
from support.world import tool_call

SHOWN_BEFORE_A_HOLD = 3


def staged(admission, prefix, prompt, generated, version=0):
    """The snapshot of a call. `prompt` is what follows `prefix`."""
    delta = [*prompt, *generated]
    record = {name: admission[name] for name in ("rollout_id", "model_call_id", "parent_call_id", "prev_len", "mode")}
    record |= {
        "delta_len": len(delta),
        "cum_len": len(prefix) + len(delta),
        "weight_version": version,
        "token_ids_delta": delta,
        "token_mask_delta": [0.0] * len(prompt) + [1.0] * len(generated),
        "generation_log_probs_delta": [0.0] * len(prompt) + [-0.5] * len(generated),
        "extras_digest": staging.extras_digest(None),
        "chain_hash": staging.chain_hash(admission["parent_chain_hash"], delta),
        "cumulative_hash": staging.cumulative_hash([*prefix, *delta]),
    }
    return record | {"digest": staging.staged_digest(record)}


def coordinates_of(snapshot):
    placed = {name: value for name, value in snapshot.items() if not name.endswith("_delta") and name != "mode"}
    return placed | {"disposition": "staged", "staging_key": f"{snapshot['rollout_id']}/{snapshot['model_call_id']}"}


class Worker(JsonServer):
    """The prompt is a name and the amounts to add, one per turn. A token is a byte."""

    def __init__(self):
        super().__init__()
        self.store, self.requests, self.inventories, self.held = {}, [], [], {}
        self.drops, self.hold_turn, self.released = 0, None, threading.Event()
        self.spoil_coordinates = self.spoil_answer = lambda given: given

    def stop(self):
        self.released.set()
        super().stop()

    def snapshots(self, manifest):
        return [self.store[record["staging_key"]] for record in manifest["records"]]

    def handle(self, path, body, headers):
        if path == "/ng-control/v1/generation-cut":
            return self._cut(body) if headers["authorization"] == f"Bearer {CAPTURE_TOKEN}" else (401, {})
        if path != "/v1/chat/completions":
            return 404, {}
        self.requests.append(body)
        messages, admission = body["messages"], body.get("ng_capture")
        _, *amounts = messages[0]["content"].split()
        turn = sum(message["role"] == "tool" for message in messages)
        message = tool_call("add", amount=int(amounts[turn])) if turn < len(amounts) else {"content": "Done."}
        reply = {"choices": [{"message": message, "finish_reason": "stop", "logprobs": {"content": []}}]}
        if admission is None:
            return 200, reply
        generated = list(json.dumps(message).encode())
        if turn + 1 == self.hold_turn:
            self.held[admission["model_call_id"]] = generated[:SHOWN_BEFORE_A_HOLD]
            self.released.wait()
        prefix = [each for key in admission["staging_chain"] for each in self.store[key]["token_ids_delta"]]
        snapshot = staged(admission, prefix, messages[-1]["content"].encode(), generated)
        self.store[coordinates_of(snapshot)["staging_key"]] = snapshot
        if self.drops:
            self.drops -= 1
            return None
        return 200, reply | {"ng_commit_coords": self.spoil_coordinates(coordinates_of(snapshot))}

    def _cut(self, inventory):
        self.inventories.append(inventory)
        acks = []
        for ticket in inventory["active_prefixes"]:
            self.store[key := f"cut/{ticket['model_call_id']}"] = self.held[ticket["model_call_id"]]
            prefix = {"staging_keys": [key], "prefix_token_count": SHOWN_BEFORE_A_HOLD, "prefix_digest": "ab" * 32}
            acks.append(ticket | prefix | {"disposition": "durable_prefix", "effective_output_limit": 64})
        named = {name: inventory[name] for name in ("checkpoint_id", "inventory_digest")}
        return 200, self.spoil_answer(named | {"cut_id": "1", "inventory": inventory, "prefixes": acks})
