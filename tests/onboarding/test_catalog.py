from pathlib import Path

import pytest

from support.files import METADATA, edit


@pytest.fixture
def catalog(quick):
    quick("env", "init", "--environment", "sums", *METADATA, "--description", "A counter-intuitive \x1b[2J sum.")
    quick(
        "env", "init", "--benchmark", "sums", "--reuse-verifier", "sums", "--reward-range", 0, 1, "--higher-is-better"
    )
    quick("env", "init", "--environment", "legacy", "--profile", "external-agent-loop", "--domain", "coding")
    Path("environments/legacy/manifest.yaml").unlink()
    quick("env", "init", "--resources-server", "alone", "--description", "Counts sheep.")
    edit("benchmarks/sums/manifest.yaml", "experimental: true", "experimental: false")
    return quick


def names(entries):
    return [f"{each['name']}:{each['kind'][0]}" for each in entries]


def test_list_and_its_filters(catalog):
    listed = catalog.json("list")
    assert listed == catalog.json("list", "environments")
    assert [(each["name"], each.get("status", "-"), each["domain"]) for each in listed[5:]] == [
        ("legacy", "no-manifest", "coding"),
        ("resources_servers/alone", "no-manifest", "other"),
        ("sums", "-", "math"),
        ("sums", "experimental", "math"),
    ]
    assert names(catalog.json("list", "benchmarks")) == ["gsm8k:b", "humaneval:b", "sums:b"]
    assert names(catalog.json("list", "--domain", "Math", "--kind", "environment")) == ["sums:e"]
    assert names(catalog.json("list", "--licensing", "MIT", "--lifecycle", "active", "--modality", "text")) == [
        "sums:e"
    ]
    assert names(catalog.json("list", "--status", "no-manifest")) == ["legacy:e", "resources_servers/alone:e"]
    nothing = catalog("list", "--profile", "external-agent-loop")
    assert (nothing.stdout, nothing.stderr[:22]) == ("Nothing matches.\n", "2 entries are left out")
    assert "\x1b" not in catalog("list").stdout
    assert [each["name"] for each in catalog.json("list", "agents")] == ["legacy_agent"]


def test_inspection(catalog):
    assert "--kind" in catalog("list", "environments", "sums", status=1).stderr
    shown = catalog.json("list", "benchmarks", "sums")
    assert (shown["type"], shown["details"]["agent"], shown["details"]["datasets"]) == (
        "benchmark",
        "simple_agent",
        "sums",
    )
    assert shown["usage_example"].startswith("gym eval run --benchmark sums")
    assert "resources_servers/alone" in catalog("list", "environments", "alone").stdout
    assert "Did you mean 'alone'?" in catalog("list", "environments", "alon", status=1).stderr


def test_search_is_ranked(catalog):
    assert names(catalog.json("search", "counter")) == ["counter:e", "sums:e", "resources_servers/alone:e"]
    assert names(catalog.json("search", "blakjack")) == ["blackjack:e"]
    assert names(catalog.json("search", "game", "chance")) == ["blackjack:e"]
    assert names(catalog.json("search", "benchmarks", "math")) == ["sums:b", "gsm8k:b"]
    assert [each["name"] for each in catalog.json("search", "resources-servers", "sheep")] == ["alone"]
    assert catalog.json("search", "zzzz") == []


def test_the_first_root_has_a_name_and_a_tombstone_hides_one(catalog, tmp_path_factory, monkeypatch):
    first, here = tmp_path_factory.mktemp("first"), Path.cwd()
    monkeypatch.chdir(first)
    catalog("env", "init", "--environment", "sums", "--domain", "games")
    monkeypatch.chdir(here)
    Path("environments/legacy/.nemo_gym_tombstone").touch()
    assert "legacy:e" not in names(catalog.json("list"))
    assert "sums:e" in names(catalog.json("list", "--domain", "games", "--search-dir", first))
    monkeypatch.setenv("NEMO_GYM_EXTRA_ROOTS", str(first))
    assert "sums:e" in names(catalog.json("list", "--domain", "games"))
    assert "not a directory" in catalog("list", "--search-dir", "nowhere", status=1).stderr
