"""Input far past each limit is refused by a process that has little memory and little processor time."""

import itertools
import os
import resource
from contextlib import suppress

import httpx
import pytest

MOST_BYTES, MOST_CPU_SECONDS, HUGE = 400 * 2**20, 30, 8 * 2**30
RUN = "eval run --environment counter --engine scripted --output out.jsonl --input input.jsonl"
VALIDATE = "env validate --manifest input.yaml"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))


@pytest.mark.parametrize(
    ("command", "start", "size", "said"),
    [
        (RUN, '{"a": "', HUGE, "64 MiB"),
        (RUN, '[{"a": "', HUGE, "64 MiB"),
        (RUN, '{"a": ' + "[" * 10**6 + "]" * 10**6 + "}", None, "nested"),
        (VALIDATE, "name: ", HUGE, "1 MiB"),
        (VALIDATE, ALIASES, None, "100,000 nodes"),
        (VALIDATE, "a: " + "[" * 500_000, None, "nested"),
    ],
    ids=["line", "array", "json depth", "manifest", "aliases", "yaml depth"],
)
def test_oversized_files(gym, command, start, size, said):
    (file := gym.folder / command.split()[-1]).write_text(start)
    if size:
        os.truncate(file, size)  # It is sparse, so it takes no room.
    refused = gym(*command.split(), status=1, preexec_fn=capped)
    assert said in refused.stdout + refused.stderr


def test_oversized_requests(gym):
    server, url = gym.serve_model("--engine", "scripted", preexec_fn=capped)
    chunks, route = itertools.repeat(b" " * 2**20, 600), "/v1/responses"
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        with suppress(httpx.WriteError, httpx.ReadError):  # It may hang up on the rest.
            assert client.post(f"/ng-rollout/a{route}", content=chunks).status_code == 413
        deep = client.post(f"/ng-rollout/a{route}", content='{"input": ' + "[" * 10**6 + "]" * 10**6 + "}")
        assert (deep.status_code, "nested" in deep.text) == (400, True)
        long_id = client.post(f"/ng-rollout/{'a' * 201}{route}", json={"input": "Hi"})
        assert (long_id.status_code, "200" in long_id.text) == (400, True)
        assert client.post(f"/ng-rollout/a{route}", json={"input": "Hi"}).status_code == 200
    assert server.poll() is None


def test_the_limits_on_yaml_can_be_raised(gym):
    gym("env", "init", "--environment", "big")
    with (gym.folder / "environments/big/config.yaml").open("a") as config:
        config.write(f"table: [{'12345678, ' * 120_000}]")
    assert "$GYM_MAX_YAML_MIB" in gym("env", "validate", "big", status=1).stderr
    gym("env", "validate", "big", env={"GYM_MAX_YAML_MIB": "2"})
