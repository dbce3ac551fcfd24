"""A foreign server's own aggregate metrics."""

import json

import pytest

from support.command import write_jsonl
from support.http_server import JsonServer

METRICS = {"agent_metrics": {"f1": 0.25, "mean/reward": 9}, "key_metrics": {"f1": 0.25, "mean/reward": 9}}


class Scorer(JsonServer):
    reply = 200, METRICS

    def __init__(self):
        super().__init__()
        self.asked, self.verified = [], 0

    def handle(self, path, body, headers):
        if path == "/aggregate_metrics":
            self.asked.append(body["verify_responses"])
            return self.reply
        self.verified += path == "/verify"
        return 200, {"reward": 1, "label": "yes"} if path == "/verify" else {}


@pytest.fixture
def scorer(gym):
    write_jsonl(gym.folder / "rows.jsonl", [{"responses_create_params": {"input": "Hi."}, "n": n} for n in range(3)])
    with Scorer() as server:
        server.command = ["eval", "run", "--resources-url", server.root, "--engine", "scripted"]
        server.command += ["--input", "rows.jsonl", "--output", "out.jsonl"]
        yield server


def metrics_of(gym):
    return json.loads((gym.folder / "out_aggregate_metrics.json").read_text())[0]


def test_a_failed_call_is_said_and_loses_nothing_and_the_next_run_asks_again(gym, scorer):
    scorer.reply = 500, {"detail": "no labels"}
    first = gym(*scorer.command)
    assert "no labels" in first.stderr and "Its metrics  missing" in first.stdout
    assert "no labels" in metrics_of(gym)["server_metrics_error"]
    assert (len(gym.rows()), metrics_of(gym)["key_metrics"]["mean/reward"]) == (3, 1)

    scorer.reply = 200, METRICS
    assert "Its metrics  f1 0.25\n" in gym(*scorer.command).stdout
    metrics = metrics_of(gym)
    assert (metrics["server_metrics"], "server_metrics_error" in metrics, scorer.verified) == (METRICS, False, 3)
    assert (metrics["key_metrics"]["f1"], metrics["key_metrics"]["mean/reward"]) == (0.25, 1)
    sent = scorer.asked[-1]
    assert [(each["n"], each["label"], list(each["response"])) for each in sent] == [
        (n, "yes", ["usage"]) for n in range(3)
    ]


@pytest.mark.parametrize(("reply", "is_an_error"), [(None, True), ((200, [1]), True), ((404, {}), False)])
def test_a_broken_reply_is_an_error_and_a_missing_route_is_none(gym, scorer, reply, is_an_error):
    scorer.reply = reply
    summary = gym.json(*scorer.command)
    assert (summary["scored"], "server_metrics_error" in summary, "server_metrics" in summary) == (
        3,
        is_an_error,
        False,
    )
