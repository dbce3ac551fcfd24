"""What `gym list` says that each workload lacks."""

import json
from pathlib import Path

import pytest

JUDGE = {"judge_model_server": {"type": "responses_api_models", "name": "judge"}}


def model(**settings):
    return {"judge": {"responses_api_models": {"openai_model": {"entrypoint": "app.py", **settings}}}}


def setting(**settings):
    return {"quiz": {"resources_servers": {"quiz": settings}}}


def lay_out(settings=(), code="", more=()):
    agent = {
        "entrypoint": "app.py",
        "resources_server": {"type": "resources_servers", "name": "quiz"},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "datasets": [{"name": "example", "type": "example", "jsonl_fpath": "rows.jsonl"}],
    }
    config = setting(entrypoint="app.py", domain="math", **dict(settings)) | dict(more)
    files = {
        "environments/quiz/config.yaml": json.dumps(
            config | {"agent": {"responses_api_agents": {"simple_agent": agent}}}
        ),
        "resources_servers/quiz/app.py": f"import nemo_gym\n{code}\nQuiz.run_webserver()",
        "resources_servers/base/app.py": "class Base:\n    ray_enabled = True",
        "rows.jsonl": "{}",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def lacks(quick):
    return [lack["kind"] for lack in quick.json("list", "environments", "quiz")["lacks"]]


HOSTED = model(openai_base_url="${url}", openai_api_key="${oc.env:QUIZ_KEY,unset}") | {"url": "https://example.invalid"}


@pytest.mark.parametrize(
    ("kind", "layout", "remedy"),
    [
        ("judge", {"settings": JUDGE}, model(openai_base_url="http://127.0.0.1:1/v1")),
        ("judge", {"settings": JUDGE, "more": HOSTED}, "QUIZ_KEY"),
        ("key", {"settings": {"search_api_key": "${oc.env:QUIZ_KEY,null}"}}, "QUIZ_KEY"),
        ("key", {"settings": {"search_api_key": "${search_key}"}}, {"search_key": "abc"}),
        ("key", {"code": "class Config:\n    maps_api_key: str"}, setting(maps_api_key="abc")),
        ("setting", {"settings": {"corpus": "???"}}, setting(corpus="books")),
        ("sandbox", {"settings": {"sandbox_provider": "sandbox"}}, {"sandbox": {"docker": {}}}),
        ("service", {"settings": {"lean_host": "127.0.0.1"}}, setting(lean_host="127.0.0.1")),
        ("data", {"settings": {"test_file": "data/tests.json", "log_file": "a.log"}}, setting(test_file="rows.jsonl")),
        ("ray", {"code": "from resources_servers.base.app import Base"}, "RAY_ADDRESS"),
    ],
)
def test_a_lack_is_named_until_it_is_made_good(quick, monkeypatch, kind, layout, remedy):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    lay_out(**layout)
    assert set(lacks(quick)) == {kind}
    if isinstance(remedy, str):
        monkeypatch.setenv(remedy, "given")
    else:
        Path("env.yaml").write_text(json.dumps(remedy))
    assert lacks(quick) == []


def test_the_table_the_filter_and_the_details(quick):
    lay_out(code="shutil.which('absent-program'), shutil.which('sh'), load_dataset('x'), torch.cuda")
    Path("resources_servers/quiz/requirements.txt").write_text("absent-package")
    Path("rows.jsonl").unlink()
    shown = {line.split()[0]: line.split()[3] for line in quick("list").stdout.splitlines()}
    assert (shown["quiz"], shown["counter"], shown["gsm8k"]) == (
        "data,packages,gpu,program,downloads",
        "nothing",
        "data",
    )
    ready = {each["name"] for each in quick.json("list", "--ready")}
    assert "counter" in ready and ready.isdisjoint({"quiz", "gsm8k"})
    assert "Run: gym eval prepare --benchmark gsm8k" in quick("list", "benchmarks", "gsm8k").stdout
    quick("list", "agents", "--ready", status=2)


def test_a_fault_is_a_lack_and_hides_no_other_entry(quick, monkeypatch):
    lay_out()
    Path("resources_servers/quiz/app.py").unlink()
    monkeypatch.setenv("GYM_BWRAP", "absent-program")
    listed = {each["name"]: [lack["kind"] for lack in each["lacks"]] for each in quick.json("list")}
    assert (listed["quiz"], listed["humaneval"], listed["counter"]) == (["repair"], ["data", "sandbox"], [])
