import json
import os
import pty
import resource
import shutil
import sqlite3

import pytest

from support.cases import thorough
from support.chat_server import completion
from support.command import PATIENT, WORLD, free_port, read_jsonl, wait_for, write_jsonl
from support.harness import row


@pytest.fixture
def run(gym):
    shutil.copy(WORLD, gym.folder)
    write_jsonl(gym.folder / "rows.jsonl", [row(f"task-{n}", name=f"task-{n}") for n in range(3)])
    return [
        *("eval", "run", "--environment", "world.py:Walk", "--input", "rows.jsonl", "--output", "out.jsonl"),
        *("--engine", "scripted", "--model", f"{WORLD}:walk_script"),
    ]


def bundled(name="guess_number"):
    return ["eval", "run", "--environment", name, "--output", "out.jsonl"]


@pytest.mark.parametrize("name", ["counter", "guess_number", "blackjack"])
def test_bundled_environment_runs_and_summarises(gym, name):
    summary = gym(*bundled(name), "--engine", "scripted", "--limit", 4, "--num-repeats", 2).stdout

    rewards = [result["reward"] for result in gym.rows()]
    assert len(rewards) == 8
    assert f"Mean reward  {sum(rewards) / 8:.3f} ± " in summary
    [metrics] = json.loads((gym.folder / "out_aggregate_metrics.json").read_text())
    assert metrics["key_metrics"]["mean/reward"] == pytest.approx(sum(rewards) / 8)
    assert metrics["_ng_environment_server"] == name


def test_json_stdout_is_one_document_even_when_user_code_prints(gym, run):
    done = gym(*run, "--json")
    assert json.loads(done.stdout)["scored"] == 3
    assert "chatter" in done.stderr


def test_progress_is_a_bar_on_a_terminal_and_lines_otherwise(gym, run):
    (gym.folder / "hold-verify").touch()
    process = gym.start(*run)
    assert "0/3 rollouts, 3 running" in process.stderr.readline()
    (gym.folder / "hold-verify").unlink()
    gym.finish(process)
    reader, terminal = pty.openpty()
    process = gym.start(*run, "--overwrite", stderr=terminal, env={"TERM": "xterm"})
    assert process.wait() == 0
    assert "━" in os.read(reader, 65536).decode(errors="ignore")


def test_finished_run_repeats_nothing_and_can_grow(gym, run):
    gym(*run, "--limit", 2)
    first, calls = gym.rows(), len(gym.logged("model"))
    gym(*run, "--limit", 2, "--resume", "--concurrency", 1, "--step-timeout", 500)
    assert (gym.rows(), len(gym.logged("model"))) == (first, calls)

    assert gym.json(*run, "--num-repeats", 2)["recovery"]["rollouts_kept"] == 2
    assert len(gym.rows()) == 6
    assert len(gym.logged("model")) == 3 * calls
    assert "can grow but not shrink" in gym(*run, status=1).stderr


@pytest.mark.parametrize(
    ("change", "named"),
    [(["--seed", 1], "seed"), (["--temperature", 0.5], "temperature"), (["--model", "x"], "model")],
)
def test_changed_setting_is_refused_by_name(gym, run, change, named):
    gym(*run)
    before = gym.rows()
    error = gym.json(*run, *change, status=1)["error"]
    assert error["code"] == "run_changed"
    assert f"Changed: {named} (was" in error["detail"]
    assert gym.rows() == before


def test_changed_source_is_refused_but_line_endings_are_no_change(gym, run):
    source, helper = gym.folder / "world.py", gym.folder / "helper.py"
    helper.write_text("LIMIT = 1\n")
    source.write_text(source.read_text() + "from helper import LIMIT\n")
    gym(*run)
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    gym(*run)
    helper.write_text("LIMIT = 2\n")
    assert "environment source" in gym(*run, status=1).stderr


def test_allow_changes_reruns_only_changed_rows_and_records_it(gym, run):
    gym(*run)
    old = (gym.folder / "out.jsonl").read_bytes()
    write_jsonl(gym.folder / "rows.jsonl", [row("task-0", name="task-0"), row("other", name="other")])
    assert "Changed: input" in gym(*run, status=1).stderr
    gym.events.unlink()

    summary = gym.json(*run, "--allow-changes")

    assert [change["setting"] for change in summary["allowed_changes"]] == ["input"]
    assert [result["name"] for result in gym.rows()] == ["task-0", "other"]
    assert {event[1] for event in gym.logged("model")} == {"other"}
    assert (gym.folder / "out.jsonl.old-1").read_bytes() == old


def test_failure_is_typed_left_out_of_the_mean_and_rescored_with_no_model_call(gym, run):
    broken = gym.folder / "break-verify"
    broken.touch()
    done = gym(*run, status=1)
    [failure] = gym.rows("out_failures.jsonl")
    assert (failure["failure_kind"], failure["_ng_failure_stage"]) == ("environment_error", "verification")
    assert failure["_ng_failure_terminal"]
    assert "reward" not in failure
    assert f"{sum(result['reward'] for result in gym.rows()) / 2:.3f}" in done.stdout
    assert "33.3% failed" in done.stdout
    assert "\\x1b[2J is broken (world.py, line" in done.stdout
    calls = len(gym.logged("model"))

    assert "raise RuntimeError" in gym.start(*run, "--retry-failed", "resume", "--verbose").communicate()[1]

    broken.unlink()
    gym(*run, status=1)
    gym(*run, "--retry-failed", "resume")

    assert (len(gym.rows()), gym.rows("out_failures.jsonl")) == (3, [])
    assert len(gym.logged("model")) == calls


def test_hung_verifier_fails_and_does_not_hold_the_process(gym, run):
    (gym.folder / "hold-verify").touch()
    process = gym.start(*run, "--step-timeout", 3600, "--json", script=PATIENT)
    for attempt in (1, 2):
        wait_for(lambda attempt=attempt: len(gym.logged("verify")) == 3 * attempt)
        gym.skip(3601)
    assert json.loads(gym.finish(process, 1).stdout)["failures_by_kind"] == {"environment_timeout": 3}


@pytest.mark.parametrize("damage", [lambda old: old[:-40], lambda old: b"\0junk\n" + old, lambda old: b""])
def test_damaged_output_is_rebuilt_from_the_journal(gym, run, damage):
    gym(*run)
    output, before = gym.folder / "out.jsonl", gym.rows()
    damaged = damage(output.read_bytes())
    output.write_bytes(damaged)

    done = gym(*run)

    assert gym.rows() == before
    if damaged:
        assert "differs from the journal" in done.stderr and "damaged" in done.stderr
        assert (gym.folder / "out.jsonl.old-1").read_bytes() == damaged


def test_damaged_or_newer_journal_is_refused_and_results_stay(gym, run):
    gym(*run)
    journal, before = gym.folder / "out_journal.sqlite", gym.rows()
    whole = journal.read_bytes()
    with sqlite3.connect(journal) as database:
        database.execute("PRAGMA user_version = 99")
    database.close()
    assert "Upgrade gym-core" in gym(*run, status=1).stderr
    for damaged in (whole.replace(b'"reward":0.', b'"reward":1.'), b"not a database" * 100):
        journal.write_bytes(damaged)
        assert gym.json(*run, status=1)["error"]["code"] == "journal_damaged"
        assert gym.rows() == before
    gym(*run, "--overwrite")
    assert gym.rows() == before


@pytest.mark.parametrize("room", [thorough(2_000), 150_000, thorough(400_000)])
def test_full_disk_stops_clearly_and_loses_nothing(gym, run, room):
    def cap_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    run = [*run, "--concurrency", 1]
    # Coverage's counts would not fit either, and bytecode that is cut short would break every later import.
    unmeasured = {"COVERAGE_PROCESS_CONFIG": "", "PYTHONDONTWRITEBYTECODE": "1"}
    assert "what was saved is safe" in gym(*run, status=1, preexec_fn=cap_files, env=unmeasured).stderr
    gym(*run)
    assert len(gym.rows()) == 3
    assert len(gym.logged("model")) <= 3 * 6 + 1


def test_existing_files_are_never_overwritten_by_accident(gym, run):
    (gym.folder / "out.jsonl").write_text("precious\n")
    assert "--overwrite" in gym(*run, status=1).stderr
    assert "over its input" in gym(*run, "--output", "rows.jsonl", "--overwrite", status=1).stderr
    assert (gym.folder / "out.jsonl").read_text() == "precious\n"
    assert len(read_jsonl(gym.folder / "rows.jsonl")) == 3


def test_bad_rows_are_named_before_any_model_call(gym, run):
    write_jsonl(gym.folder / "rows.jsonl", [row(name="a"), row(nmae="b"), row(name=3)])
    error = gym(*run, status=1).stderr
    assert "rows.jsonl, line 2: name: missing. The row has 'nmae'" in error
    assert "rows.jsonl, line 3: name: Input should be a valid string" in error
    assert gym.logged() == []


def test_wrong_url_key_or_model_stops_with_one_line(gym, chat_server):
    chat_server.key = "right-key"
    good = ["--model-url", chat_server.url, "--model-api-key", "right-key"]
    gym(*bundled(), *good, "--limit", 1)
    for more, cause in [
        (["--model-url", f"http://127.0.0.1:{free_port()}/v1"], "Cannot reach"),
        (["--model-url", chat_server.root], "ends in /v1"),
        (["--model-url", chat_server.root, "--model", "tiny"], "ends in /v1"),
        (["--model-url", "localhost:8000"], "is not a URL"),
        (["--model-api-key", "wrong-secret"], "key is missing or wrong"),
        (["--model", "tinny"], "Did you mean 'tiny'?"),
    ]:
        [line] = gym(*bundled(), *good, *more, "--overwrite", status=1).stderr.splitlines()
        assert cause in line
        assert "wrong-secret" not in line
        assert len(gym.rows()) == 1
    assert not any(b"right-key" in path.read_bytes() for path in gym.folder.iterdir())


def test_wrong_name_that_shows_only_at_the_first_call_does_not_bind_the_run(gym, chat_server):
    chat_server.models = None
    chat_server.reply = lambda body: completion("7") if body["model"] == "tiny" else (404, {"error": "no such model"})
    [line] = gym(*bundled(), "--model-url", chat_server.url, "--model", "tinny", status=1).stderr.splitlines()
    assert "no such model" in line
    gym(*bundled(), "--model-url", chat_server.url, "--model", "tiny")


def test_judge_flag_names_a_model(gym, chat_server):
    (gym.folder / "judged.py").write_text(
        "from gym_adapters import Resources\n"
        "class Judged(Resources):\n"
        "    def verify(self, response):\n"
        "        return float(self.judge_sync('grader', response.output_text))\n"
    )
    chat_server.reply = lambda body: completion("0.25")
    write_jsonl(gym.folder / "rows.jsonl", [row()])
    run = [*bundled("judged.py:Judged"), "--input", "rows.jsonl", "--engine", "scripted"]
    assert "judge named 'grader'" in gym(*run, status=1).stderr
    assert gym.json(*run, "--judge", f"grader=tiny@{chat_server.url}", "--overwrite")["mean_reward"] == 0.25


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["eval", "run", "--output", "o.jsonl"], 2, "exactly one of"),
        ([*bundled(), "--concurrency", 0], 2, "--concurrency"),
        ([*bundled(), "--engin", "openai"], 2, "--engine"),
        ([*bundled(), "--engine", "openai"], 1, "needs --model-url"),
        (bundled("guess_numbr"), 1, "Did you mean 'guess_number'?"),
        (bundled("gsm8k"), 1, "--benchmark gsm8k"),
        (["eval", "run", "--benchmark", "gsm8k", "--output", "o.jsonl"], 1, "gym eval prepare"),
        ([*bundled(), "--input", "absent.jsonl"], 1, "Cannot read absent.jsonl"),
        ([*bundled(f"{WORLD}:Wolk"), "--input", "x"], 1, "Did you mean 'Walk'?"),
        ([*bundled(f"{WORLD}:Task"), "--input", "x"], 1, "not a subclass of Resources"),
    ],
)
def test_mistakes_get_a_remedy_and_an_exit_status(gym, arguments, status, said):
    assert said in gym.json(*arguments, status=status)["error"]["detail"]


def test_prepare_takes_a_file_or_a_url_and_the_benchmark_runs(gym, chat_server):
    problems = [
        {"question": "What is 1,000 + 7?", "answer": "So 1,007.\n#### 1,007"},
        {"question": "?", "answer": "#### 2"},
    ]
    source = write_jsonl(gym.folder / "source.jsonl", problems)
    assert gym.json("eval", "prepare", "--benchmark", "gsm8k", "--source", source)["rows"] == 2
    prepared = gym.folder / "benchmarks/gsm8k/data/test.jsonl"
    from_file = prepared.read_bytes()
    prepared.unlink()

    handle = chat_server.handle
    chat_server.handle = lambda path, *more: (200, source.read_bytes()) if path == "/data" else handle(path, *more)
    assert "status 404" in gym("eval", "prepare", "--benchmark", "gsm8k", "--source", chat_server.root, status=1).stderr
    gym("eval", "prepare", "--benchmark", "gsm8k", "--source", f"{chat_server.root}/data")
    assert prepared.read_bytes() == from_file

    chat_server.reply = lambda body: completion("#### 1007")
    gym("eval", "run", "--benchmark", "gsm8k", "--output", "out.jsonl", "--model-url", chat_server.url)
    assert [result["reward"] for result in gym.rows()] == [1, 0]
