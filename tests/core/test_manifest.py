"""The manifest's model. Each case of the data file has nemo-gym 0.7.0's verdict, and some say what would be better."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from gym_adapters import load_manifest
from gym_core import Manifest, ManifestError
from gym_core.manifest.model import json_schema
from gym_core.manifest.reading import read_manifest
from gym_core.manifest.sync import with_values

CASES = {case["id"]: case for case in json.loads((Path(__file__).parents[1] / "data/manifest_cases.json").read_text())}
PLAIN = CASES["benchmark-minimal"]["yaml"]

# For each case that has a better behaviour: whether we accept it, and what we must say.
BETTER = {
    "unknown-key": (False, "Did you mean 'licensing'?"),
    "name-free-text": (False, "leads out of the catalog"),
    "name-integer": (False, "quotes: '2048'"),
    "version-float-trap": (False, "quotes: '1.10'"),
    "version-date-trap": (False, "quotes: '2026-08-01'"),
    "version-free-text": (True, "not a semantic version"),
    "description-colon": (False, "mapping values are not allowed in this context. Put quotes"),
    "licensing-label-capitalised": (False, "Did you mean 'proprietary'?"),
    "licensing-config-spelling": (False, "Did you mean 'Apache-2.0'?"),
    "authors-norway-trap": (False, "quotes: 'No'"),
    "authors-at-sign": (False, "Put quotes around a value that starts with @"),
    "reward-booleans": (False, "not true or false"),
    "reward-octal-trap": (True, "octal number 8"),
    "config-path-absolute": (False, "is absolute"),
    "external-agent-resources-key-absent": (True, "resources_server: null"),
    "dataset-repeats-true": (False, "not true or false"),
    "benchmark-split-year": (False, "quotes: '2024'"),
    "adopted-ref-digits": (False, "Put it in quotes"),
    "adopted-impossible-date": (False, "not a day of the calendar"),
    "yaml-duplicate-key": (False, "repeated; line 5"),
    "yaml-duplicate-datasets": (False, "repeated; line 13"),
    "several-faults": (False, "model_server: The profile custom-gym-verifier needs it"),
}
BEYOND_THE_SCHEMA = (
    "licensing",
    "yaml-",
    "name-",
    "reward-infinite",
    "reward-nan",
    "config-path-absolute",
    "optional-empty",
)


def read(text):
    try:
        reading = read_manifest(text, "m.yaml")
    except ManifestError as error:
        return None, error.faults
    return reading.manifest, reading.faults


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_verdict(case):
    manifest, faults = read(case["yaml"])
    is_valid, said = BETTER[case["id"]] if case.get("better") else (case["valid"], "")
    assert (manifest is not None) == is_valid
    assert said in " ".join(map(str, faults))
    assert all(fault.place.line for fault in faults)
    if manifest:
        assert manifest.model_dump(mode="json").items() >= case.get("loaded", {}).items()
        assert read(manifest.to_yaml())[0] == manifest == Manifest.model_validate(manifest.model_dump())
        Draft202012Validator(json_schema()).validate(yaml.safe_load(manifest.to_yaml()))
    elif case["field"]:
        assert case["field"] in [fault.field for fault in faults]
        if not case["id"].startswith((*BEYOND_THE_SCHEMA, "adopted-")):
            assert not Draft202012Validator(json_schema()).is_valid(yaml.safe_load(case["yaml"]))


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ("[0, 1]", "[1, 0]", "reward"),
        ("[ada]", "[ada, ' ada']", "authors"),
        (", prepare_script: prepare.py", "", "datasets.0.prepare_script"),
        ("canonical", "- {name: main, type: train, jsonl_fpath: t}\ncanonical", "datasets.1.name"),
    ],
)
def test_rules_hold_in_files_and_in_code(old, new, field):
    text = PLAIN.replace(old, new)
    assert [fault.field for fault in read(text)[1]] == [field]
    with pytest.raises(ValueError, match=field):
        Manifest(**yaml.safe_load(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    text = PLAIN.replace("Adds two", "Größe ✓")
    (tmp_path / "m.yaml").write_bytes(f"---\n{text}---\n".replace("\n", newline).encode(encoding))
    assert load_manifest(tmp_path / "m.yaml") == read(text)[0]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (PLAIN.replace("Adds", "Größe").encode("cp1252"), ":6: It is not valid UTF-8"),
        (BOMB.encode(), "more than 100,000 nodes"),
        (b"a: " + b"[" * 500_000, "nested more than"),
        (b"a: &a [*a]", "no finished anchor"),
        (b"#" * 2**20 + b"\n", "over the limit of 1 MiB"),
        (b"name: \x00", "not valid YAML"),
        (b"description: {{ text }}", "plain text"),
        (b"a: " + b"9" * 5000, "not a valid int"),
        (b"```yaml\nname: a\n```", "Markdown fence"),
        ("name:\xa0a\nkind: b".encode(), "Line 1 has a non-breaking space"),
    ],
    ids=range(10),
)
def test_hostile_files_are_refused_by_cause(tmp_path, content, said):
    (tmp_path / "m.yaml").write_bytes(content)
    with pytest.raises(ManifestError, match=said):
        load_manifest(tmp_path / "m.yaml")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "type", "range", "ref"]), inner)
    ),
)


@given(st.dictionaries(st.sampled_from(list(Manifest.model_fields)), VALUES, max_size=4))
def test_any_value_gives_a_manifest_or_a_fault(changes):
    manifest, faults = read(yaml.safe_dump(yaml.safe_load(PLAIN) | changes))
    assert (manifest is None) == any(not fault.is_warning for fault in faults)


COMMENTED = """# Mine.
name: demo   # the folder
agent_server: old  # stale
datasets:  # see the config
  # the first
  - name: a
    type: train  # not yet
    jsonl_fpath: 'a#.jsonl'

# About the model.
model_server:
description: >
  Folded   text
"""


def test_sync_changes_nothing_but_the_values():
    dataset = {"name": "a", "type": "example", "jsonl_fpath": "a#.jsonl", "prepare_script": None, "num_repeats": 2}
    values = {"agent_server": "no", "datasets": [dataset], "model_server": "m", "grading_mode": "1.10"}
    expected = (
        COMMENTED.replace(" old", " 'no'").replace("train", "example").replace("model_server:", "model_server: m")
    )
    expected = expected.replace(".jsonl'\n", ".jsonl'\n    num_repeats: 2\n") + "grading_mode: '1.10'\n"
    assert with_values(COMMENTED, "m", values) == expected
    assert with_values(COMMENTED.replace("\n", "\r\n"), "m", values) == expected.replace("\n", "\r\n")


DATASETS = st.lists(
    st.fixed_dictionaries({"name": st.text(max_size=5), "type": st.just("train")}), min_size=1, max_size=3
)


@given(
    st.sampled_from([COMMENTED, PLAIN, json.dumps(yaml.safe_load(PLAIN)), "a: &x b\nagent_server: *x # c\n"]),
    st.fixed_dictionaries(
        {}, optional={"agent_server": st.text(max_size=9), "datasets": DATASETS, "grading_mode": st.none()}
    ),
)
def test_sync_sets_any_value_in_any_layout_and_keeps_every_comment(text, values):
    edited = with_values(text, "m", values)
    assert yaml.safe_load(edited) == yaml.safe_load(text) | values
    assert all(line.partition("# ")[2] in edited for line in text.splitlines())
