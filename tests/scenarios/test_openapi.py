"""schemathesis against each real server's own description: no request gets a 500, a traceback or another shape."""

import json
import uuid

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance

from support.cases import thorough
from support.cluster import AUTHORIZED, Cluster, http


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Cluster(folder := tmp_path_factory.mktemp("servers")) as cluster:
        (folder / "anything.py").write_text(
            "from gym_adapters import Resources\nclass Anything(Resources):\n    def verify(self, response): return 1"
        )
        model, resources = (
            cluster.add("model", "model", "--engine", "scripted"),
            cluster.add("resources", "resources", "anything.py"),
        )
        agent = cluster.add("agent", "agent", "--model-url", f"{model}/v1", "--resources-url", resources)
        cluster.add("environment", "environment", "--agent-url", agent, "--resources-url", resources)
        yield cluster.start()


def in_a_session(url, kind, route, body):
    name = uuid.uuid4().hex
    ids = {"episode_id": {"rollout_id": name, "attempt": 0}, "task_id": {"taskset": "t", "task_id": "1"}}
    start, seed = ("v1/agent_sessions", ids | {"agent_session_id": name}) if kind == "agent" else ("seed_session", {})
    seeded = http("POST", f"{url}/ng-rollout/{name}/{start}", seed).raise_for_status()
    cookie = {"cookie": seeded.headers["set-cookie"].partition(";")[0]}
    return http("POST", f"{url}/ng-rollout/{name}/{route}", headers=cookie, content=json.dumps(body))


def test_a_row_that_asks_for_a_stream_is_run_like_any_other(servers):
    row = {"responses_create_params": {"input": "Go.", "stream": True}, "_ng_rollout_id": "streamed"}
    assert http("POST", f"{servers.urls['agent']}/run", row).json()["reward"] == 1


@pytest.mark.parametrize(
    ("kind", "examples"),
    [("resources", 2), *(thorough(kind, 10) for kind in ("environment", "agent", "resources", "model"))],
)
def test_no_request_breaks_a_server(servers, kind, examples):
    url = servers.urls[kind]
    schema = schemathesis.openapi.from_dict(http("GET", f"{url}/openapi.json").json())
    statuses = set()

    def check(case):
        # Only a session that this test has seeded is used, so no made-up URL in a grant is ever called.
        response = case.call(url, headers=AUTHORIZED)
        if kind in ("agent", "resources") and isinstance(case.body, dict) and "ng-control" not in case.path:
            route = case.formatted_path.removeprefix("/ng-rollout/").partition("/")[2]
            assert in_a_session(url, kind, route, case.body).status_code not in (500, 503), (route, case.body)
        statuses.add(response.status_code)
        assert response.status_code not in (500, 503), (case.body, response.text)
        case.validate_response(response, checks=[response_schema_conformance])
        if "ng-control" in case.path and (open_id := servers.status(kind)["checkpoint_id"]):
            servers.control(kind, "resume", open_id)

    quick = settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    for operation in (each.ok() for each in schema.get_all_operations()):
        if kind == "resources" or "ng-control" not in operation.path:  # All four share the code of those routes.
            has_input = operation.method == "post" or "{" in operation.path
            for mode in GenerationMode if has_input else [GenerationMode.POSITIVE]:
                quick(given(operation.as_strategy(generation_mode=mode))(check))()
    assert 200 in statuses and statuses & {400, 422}
