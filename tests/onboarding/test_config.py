"""Resolving configs, choosing their components, and inferring profiles."""

import pytest
import yaml

from gym_adapters.workspace.roots import Workspace
from gym_core import ManifestError
from gym_core.manifest import rows
from gym_core.manifest.composition import compose
from gym_core.manifest.documents import read_mapping
from gym_core.manifest.faults import Place
from gym_core.manifest.fixture import Case, Contract
from gym_core.manifest.prompts import Prompt
from gym_core.manifest.source import exports_fixture, infer_profile, parsed_source, required_row_fields
from gym_core.manifest.sync import with_values


@pytest.fixture
def resolve(tmp_path):
    def resolved(main, **others):
        for name, content in {"main": main, **others}.items():
            (tmp_path / f"{name}.yaml").write_text(
                content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
            )
        return Workspace([tmp_path]).resolve(tmp_path / "main.yaml")

    return resolved


def errors(config):
    return "\n".join(str(fault) for fault in config.faults if not fault.is_warning)


def own(config):
    return {key: value for key, value in config.tree.items() if not key.startswith(("policy_", "config_paths"))}


def server(server_type, implementation, **settings):
    return {server_type: {implementation: {"entrypoint": "app.py", **settings}}}


def refers(server_type, name):
    return {"type": server_type, "name": name}


def resources(**settings):
    return server("resources_servers", "scorer", domain="math", **settings)


def agent(of="rs", implementation="simple_agent", **settings):
    return server("responses_api_agents", implementation, resources_server=refers("resources_servers", of), **settings)


def front(name, **settings):
    return server("environment_servers", "legacy_agent", agent_server=refers("responses_api_agents", name), **settings)


def data(**more):
    return [{"name": "d", "type": "example", "jsonl_fpath": "d.jsonl", **more}]


def test_includes_merge_in_post_order(resolve):
    config = resolve(
        "config_paths: [a.yaml, b.yaml]\nm: {main: 1, kept: '???'}\nrate: 1e3\nday: 2026-01-01\n",
        a="config_paths: [shared.yaml]\nm: {a: 1, who: a, list: [1, 2], kept: a, nulled: 1}\n",
        b="config_paths: [shared.yaml, c.yaml]\nm: {list: [3], nulled: null}\n",
        c="m: {who: c}\n",
        shared="m: {a: shared}\n",
    )
    merged = {"a": 1, "who": "c", "list": [3], "kept": "a", "nulled": None, "main": 1}
    assert (own(config), errors(config)) == ({"m": merged, "rate": 1000.0, "day": "2026-01-01"}, "")


def test_directives_move_copy_delete_and_follow_chains(resolve):
    config = resolve(
        """
        third: {_inherit_from: second, z: 3, _delete_key: "gone, local", local: 1}
        second: {_inherit_from: first, y: 2}
        twin: {_inherit_from: first}
        first: {x: 1, gone: 1, local: 0}
        base: {inner: {n: 1}, near: {_copy: base.inner, m: 2}}
        listed: [{_copy: base.inner}, "${copy:third.y}"]
        """
    )
    assert (errors(config), own(config)) == (
        "",
        {
            "third": {"x": 1, "local": 0, "y": 2, "z": 3},
            "twin": {"x": 1, "gone": 1, "local": 0},
            "base": {"inner": {"n": 1}, "near": {"n": 1, "m": 2}},
            "listed": [{"n": 1}, 2],
        },
    )


def test_environment_servers_follow_a_renamed_agent_and_a_template_replaces_agents(resolve):
    base = {
        "rs": resources(),
        "old_simple_agent": agent(datasets=data(), max_steps=1),
        "env": front("old_simple_agent"),
    }
    moved = resolve(base | {"new": {"_inherit_from": "old_simple_agent"}})
    assert (moved.faults, moved.instances["env"].referent("agent_server")) == ([], "new")
    twice = resolve(base | {name: {"_inherit_from": "old_simple_agent"} for name in "ab"})
    assert "env.agent_server.name: No instance" in errors(twice)

    swapped = resolve(base | {"template": agent("???", "clever", depth=2)})
    new = swapped.instances["old_clever"]
    assert (swapped.faults, swapped.instances["env"].referent("agent_server")) == ([], "old_clever")
    assert (new.referent("resources_server"), len(new.datasets), new.settings.keys() & {"depth", "max_steps"}) == (
        "rs",
        1,
        {"depth"},
    )


def test_interpolation_reaches_dataset_paths_but_not_deeper_secrets(resolve, monkeypatch):
    monkeypatch.setenv("GYM_TEST_MODE", "strict")
    settings = {
        "grading_mode": "${oc.env:GYM_TEST_MODE}",
        "deep": {"key": "${unset}"},
        "n": "${oc.select:absent,${count}}",
    }
    config = resolve(
        {
            "dir": "data",
            "count": 3,
            "rs": resources(**settings, datasets=data(jsonl_fpath="${dir}/d.jsonl")),
            "a": agent(),
        }
    )
    composition = compose(config, None, Place("m"))
    assert (errors(config), composition.resources.settings["n"], composition.mirrors()["grading_mode"]) == (
        "",
        3,
        "strict",
    )
    assert composition.owner.datasets[0].jsonl_fpath == "data/d.jsonl"
    assert composition.mirrors()["datasets"][0]["jsonl_fpath"] == "${dir}/d.jsonl"


@pytest.mark.parametrize(
    ("main", "said"),
    [
        ("config_paths: a.yaml", "main.yaml:1: config_paths: It must be a list of paths. Write [a.yaml]."),
        ("config_paths: [A.yaml]", "Did you mean 'a.yaml'?"),
        ("config_paths: [a.yaml, cycle.yaml]", "cycle.yaml:1: config_paths: main.yaml includes this file in turn"),
        ("config_paths: [a.yaml]\nm: [1]", "main.yaml:2: m: A list and a mapping cannot be merged; the other is at"),
        ("x: {_copy: y}\ny: {_copy: x}", "leads back to this entry"),
        ("x: {y: {_copy: x}}", "leads back to this entry"),
        ("base: {}\nx: {_copy: bse}", "main.yaml:2: x._copy: There is no 'bse' in the config. Did you mean 'base'?"),
        ("base: {}\nx: {_copy: base, _delete_key: k}", "no 'k' to delete"),
        ("base: ???\nx: {_copy: base.k}\ny:\n  z: ???", "main.yaml:4: y.z: It is still ???"),
        ("x: ${judge_key}", "x: Interpolation key 'judge_key' not found. Define it in this config"),
        ("x: ${y}\ny: ${x}", "ecursive"),
        ("x: ${oc.env:GYM_TEST_UNSET}", "GYM_TEST_UNSET"),
        ("x: ${unclosed", "main.yaml:1: x:"),
        ({"rs": {"resources_servers": {"scorer": {"domain": "math"}}}, "a": agent()}, "'rs' has no entrypoint"),
        ({"rs": server("resources_servers", "scorer", domain="Math")}, "Did you mean 'math'?"),
        ({"rs": resources(), "a": agent("sr")}, "There are: rs."),
        ({"rs": resources(datasets=data(type="train", license="Apache-2.0"))}, "Did you mean 'Apache 2.0'?"),
        ({"rs": resources(datasets=data(type="benchmark"))}, "rs.datasets.0.prepare_script"),
        ({"rs": resources(datasets=data(source={"type": "huggingface"}))}, "repo_id: It is missing"),
        ({"rs": resources(datasets="d.jsonl")}, "list of mappings"),
        ({"a": agent("???")}, "no agent for it to replace"),
    ],
)
def test_faults_name_their_place_and_remedy(resolve, main, said):
    assert said in errors(resolve(main, a="m: {k: 1}", cycle="config_paths: [main.yaml]"))


@pytest.mark.parametrize("line", ["a{n}: {{l: {{_copy: a{m}}}, r: {{_copy: a{m}}}}}", "a{n}: ${{a{m}}}${{a{m}}}"])
def test_copies_and_references_that_explode_are_refused(resolve, line):
    with pytest.raises(ManifestError, match="Use fewer"):
        resolve(
            "\n".join(
                ["a0: {x: 1}" if "_copy" in line else "a0: x", *(line.format(n=n, m=n - 1) for n in range(1, 45))]
            )
        )


ROUTED = {"environment_server_routes": {"t": "env"}, "a": agent(), "b": agent()}


@pytest.mark.parametrize(
    ("config", "owner", "chosen"),
    [
        ({"rs": resources(datasets=data()), "a": agent(datasets=data())}, None, ("rs", "a")),
        ({"rs": resources(datasets=data()), "a": agent(datasets=data())}, "a", ("a", "a")),
        ({"rs": resources(datasets=data(agent="b")), "a": agent(), "b": agent()}, None, ("rs", "b")),
        (
            {
                "rs": resources(datasets=data(taskset="t")),
                "env": front("b", resources_server=refers("resources_servers", "rs")),
                **ROUTED,
            },
            None,
            ("rs", "b"),
        ),
        ({"rs": resources(datasets=data(taskset="t")), "env": front("b"), **ROUTED}, None, "must refer to rs"),
        (
            {"rs": resources(datasets=data(taskset="u")), "env": front("b"), **ROUTED},
            None,
            "names no environment server",
        ),
        ({"rs": resources(datasets=data(taskset="t", agent="a")), "env": front("b"), **ROUTED}, None, "has no pin"),
        ({"rs": resources(datasets=data()), "a": agent(), "b": agent()}, None, "Pin one of a, b"),
        (
            {"rs": resources(datasets=data(agent="a") + data(agent="b")), "a": agent(), "b": agent()},
            None,
            "several agents",
        ),
        ({"rs": resources(), "a": agent(datasets=data(agent="b")), "b": agent()}, None, "'b' is no agent of a"),
        ({"rs": resources(), "a": agent(datasets=data()), "b": agent(datasets=data())}, None, "dataset_owner"),
        ({"rs": resources(), "a": agent(datasets=data())}, "rs", "These have: a"),
        ({"rs": resources(), "a": agent()}, None, "No resources server or agent has datasets"),
    ],
)
def test_choice_of_owner_and_agent(resolve, config, owner, chosen):
    if isinstance(chosen, str):
        with pytest.raises(ManifestError, match=chosen):
            compose(resolve(config), owner, Place("m"))
    else:
        composition = compose(resolve(config), owner, Place("m"))
        assert (composition.owner.name, composition.agent.name, composition.resources.name) == (*chosen, "rs")


THEIRS = "class A({base}):\n    async def {method}(self, body):\n        'Doc.'\n        {body}\nA.run_webserver()"
OURS = "from gym_adapters import Agent\nclass A(Agent):\n    async def {method}(self, e):\n        {body}"


@pytest.mark.parametrize(
    ("template", "parts", "profile"),
    [
        (THEIRS, {"body": "return await super().responses(body)"}, "unknown"),
        (THEIRS, {"body": "raise NotImplementedError('no')"}, "external-agent-loop"),
        (THEIRS, {"body": "if body: raise NotImplementedError"}, "unknown"),
        (THEIRS, {"body": "return await self.loop(body)"}, "custom-gym-agent-loop"),
        (THEIRS, {"method": "other", "base": "agents.SimpleAgent"}, "custom-gym-verifier"),
        (THEIRS, {"method": "other"}, "unknown"),
        (THEIRS.replace("A.run_webserver()", ""), {}, "unknown"),
        (OURS, {"method": "run", "body": "return await super().run(e)"}, "unknown"),
        (OURS, {"method": "run", "body": "return (await e.model(e.input)).output_text"}, "custom-gym-agent-loop"),
        (OURS, {"method": "run", "body": "return await e.step('harness', harness, e.task)"}, "external-agent-loop"),
        (OURS, {"method": "run", "body": "return await elsewhere(e)"}, "unknown"),
        (OURS, {"method": "other"}, "custom-gym-verifier"),
    ],
)
def test_profile_inference(template, parts, profile):
    module = parsed_source(
        template.format_map({"base": "Base", "method": "responses", "body": "pass"} | parts).encode()
    )
    assert infer_profile(None, "mine", module).profile == profile
    assert infer_profile(None, "simple_agent", module).profile == "custom-gym-verifier"
    assert infer_profile("a:f", "simple_agent", module).profile == "external-rollout-driver"


def test_required_row_fields_are_read_from_the_source():
    source = """
from gym_adapters import Resources
class Base(BaseModel):
    inherited: int
    given_later: int
class Task(Base):
    given_later: int = 1
    described: int = Field(..., ge=0)
    listed: list = Field(default_factory=list)
class Scorer(Resources):
    task: Task
"""
    assert required_row_fields(parsed_source(source.encode())) == ["inherited", "described"]


def test_rare_directives(resolve):
    assert "is not a mapping" in errors(resolve({"a": 1, "b": {"_copy": "a", "more": 2}}))
    assert own(resolve({"a": {"b": {"c": 1}, "d": 2}, "e": {"_inherit_from": "a.b"}})) == {"a": {"d": 2}, "e": {"c": 1}}
    assert "no effect here" in str(resolve({"rs": resources(datasets=data(), num_repeats=2)}).faults)
    with pytest.raises(ManifestError, match="Too many files"):
        resolve("config_paths: [f0.yaml]", **{f"f{n}": f"config_paths: [f{n + 1}.yaml]" for n in range(110)})


def test_an_agent_s_own_taskset_is_routed_to_it(resolve):
    tree = {"rs": resources(), "ag": agent(datasets=data(taskset="t")), "front": front("ag")}
    assert compose(resolve(tree | {"environment_server_routes": {"t": "front"}}), None, Place("")).agent.name == "ag"


def test_what_is_read_from_a_nemo_gym_server_s_text():
    request = b"class Request(Base):\n answer: str\n kind: ClassVar[str]\n"
    server = b"class Server:\n def verify(self, body: Request): ...\n"
    assert [required_row_fields(parsed_source(code)) for code in (request + server, server)] == [["answer"], []]
    assert [exports_fixture(parsed_source(code)) for code in (b"from a import VERIFIER_FIXTURE", server)] == [1, 0]
    assert infer_profile(None, "mine", None).profile == "unknown"


def test_a_tool_that_nemo_gym_would_refuse_is_named():
    whole = {"type": "function", "name": "a", "parameters": {}, "strict": False}
    params = {"input": "Hi", "tools": [whole, {"type": "function", "name": "b"}]}
    assert "prompt: NeMo Gym does not read" in rows.unportable(rows.checked_task({"prompt": "Go."}))
    assert "tools.1: NeMo Gym needs" in rows.unportable(rows.checked_task({"responses_create_params": params}))


def test_a_prompt_leaves_other_keys_and_rows_that_are_no_objects_to_others():
    assert Prompt.read(read_mapping("user: Hi\nauthor: Ada", "prompt.yaml")).applied_to([1]) == [1]


def test_an_end_of_the_range_is_no_partial_credit():
    case = Case(name="half", kind="partial_credit", request={}, expected_reward=1)
    assert "no partial credit" in Contract(0, 1, False).fault_in(case, [1], updating=False)


def test_a_sync_that_would_change_an_alias_is_left_to_the_author():
    with pytest.raises(ManifestError, match="by hand"):
        with_values("agent_server: &a [x]\nname: *a\n", "manifest.yaml", {"agent_server": "new"})
    with pytest.raises(ManifestError, match="by hand"):
        with_values("datasets: &a [{name: x}]\nother: *a\n", "manifest.yaml", {"datasets": [{"name": "y"}]})
