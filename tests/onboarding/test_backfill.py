"""Manifests for workloads that have none, the baseline of those, and the static index."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from gym_adapters import load_manifest
from support.files import METADATA, edit, snapshot


@pytest.fixture
def legacy(quick):
    quick("env", "init", "--benchmark", "sums", *METADATA)
    quick("env", "init", "--environment", "loop", "--profile", "custom-gym-agent-loop")
    quick("env", "init", "--resources-server", "alone")
    for path in Path().glob("*/*/manifest.yaml"):
        path.unlink()
    Path("benchmarks/sums/hard.yaml").write_text(Path("benchmarks/sums/config.yaml").read_text())
    edit("benchmarks/sums/hard.yaml", "type: benchmark", "type: benchmark\n        license: MIT")
    return quick


def test_backfill_changes_no_file_and_guesses_only_what_nothing_shows(legacy):
    before = snapshot()
    assert len(legacy.json("env", "backfill", "--all", "--dry-run")) == 4 and snapshot() == before
    reports = {each["name"]: each for each in legacy.json("env", "backfill", "--all")}
    assert snapshot().items() > before.items()
    assert reports["sums/hard"]["placeholders"] == ["authors", "reward", "canonical_split"]
    hard, loop = (load_manifest(reports[name]["files"][-1]) for name in ("sums/hard", "loop"))
    assert (hard.licensing, hard.domain, hard.description) == ("MIT", "math", "Todo list sums.")
    assert loop.integration_profile == "custom-gym-agent-loop"
    legacy("env", "validate", "--all")
    assert "is a placeholder" in legacy("env", "publish", "alone", status=1).stderr
    assert legacy.json("list", "environments", "resources_servers/alone")["name"] == "resources_servers/alone"
    assert "has a manifest already" in legacy("env", "backfill", "loop", status=1).stderr


def test_what_cannot_be_backfilled_has_a_reason_and_stops_no_other(legacy):
    edit("environments/loop/config.yaml", "name: loop_resources_server", "name: gone")
    reasons = {each["name"]: each["reason"] for each in legacy.json("env", "backfill", "--all", status=1)}
    assert "'gone'" in reasons.pop("loop") and set(reasons.values()) == {None}


def test_a_baseline_excuses_only_what_it_lists(legacy):
    check = ["env", "validate", "--all", "--baseline", "legacy.txt"]
    assert "--update-baseline" in legacy(*check, status=1).stderr
    legacy(*check, "--update-baseline")
    assert "something else" in legacy(*check[:-1], "benchmarks/sums/hard.yaml", "--update-baseline", status=1).stderr
    legacy("env", "init", "--resources-server", "fresh")
    assert "resources_servers/fresh is not in the baseline" in legacy(*check, status=1).stderr
    for name in ("fresh", "loop"):
        legacy("env", "backfill", name)
    assert "'environment loop' has a manifest now" in legacy(*check).stderr


def test_an_index_lists_what_the_folders_do_and_holds_no_path(legacy, tmp_path):
    Path("environments/loop/manifest.yaml").write_text("name: [")
    legacy("env", "index", "--output", "site")
    assert not any(str(tmp_path) in path.read_text() for path in Path("site").iterdir())
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}"
        for place in ("site", f"{url}/site", f"{url}/site/index.html"):
            listed = legacy.json("list", "--index", place)
            assert [(e["name"], e["status"]) for e in listed] == [(e["name"], e["status"]) for e in legacy.json("list")]
        assert legacy.json("search", "blackjak", "--status", "validated", "--index", f"{url}/site")[0]["certificate"]
        assert "status 404" in legacy("list", "--index", url, status=1).stderr
        host.shutdown()
    Path("site/index.json").write_text('{"format_version": 2}')
    assert "Upgrade" in legacy("list", "--index", "site", status=1).stderr
    Path("site/index.json").write_text("{}")
    assert "is no index" in legacy("list", "--index", "site", status=1).stderr
    assert "did not write" in legacy("env", "index", "--output", "site", status=1).stderr
