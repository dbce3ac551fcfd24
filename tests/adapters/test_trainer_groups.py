"""What the verl loop and the SkyRL generator share. tests/peers runs them inside those trainers."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from gym_adapters.integrations.client_engine import ClientEngine, ClientReply
from gym_adapters.integrations.group_journals import journals_in
from gym_adapters.integrations.saved_weights import SavedWeights
from gym_adapters.integrations.trainer_groups import EngineFailures, GroupPlayer, task_row
from gym_adapters.integrations.trainer_options import TrainerOptions
from gym_core import InputError, OutageError, SetupError
from support.cluster import counter_row
from support.command import free_port
from support.tokens import END, ToyTokenizer, trained_text
from support.trainers import save_checkpoint

pytestmark = pytest.mark.anyio

WEIGHTS, TASK = "a" * 32, "b" * 32
ROW = task_row([{"role": "user", "content": "Rest."}], {"initial_count": 0, "expected_count": 0})
DUEL = """
from gym_adapters import Agent, Resources

class Duel(Resources):
    def verify(self, response):
        return {"reward": 0, "seat_rewards": {"white": 1, "black": self.task["black"]}}

class Both(Agent):
    async def run(self, episode):
        for seat in ("white", "black"):
            await episode.model(f"You are {seat}.", seat=seat)
        return "Over."
"""


class Client(ClientEngine):
    """Each of its replies is an error to raise, or some text and a stop reason."""

    def __init__(self, *replies):
        super().__init__(ToyTokenizer(), {"temperature": 0.5, "top_p": 1.0, "top_k": 9, "stop_token_ids": [7]})
        self.replies, self.asked = list(replies), []

    async def ask(self, session_id, prompt_ids, params):
        self.asked.append(params)
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        ids = ToyTokenizer().encode(reply[0])
        return ClientReply(ids, [-1.0] * len(ids), reply[1], 0, 0)

    def room_for(self, sampling):
        return 20 - sampling.position


async def play(engine, folder=None, row=ROW, fixed=(), **options):
    player = GroupPlayer(
        options=TrainerOptions.checked({"environment": "counter", **options}),
        weights=SavedWeights("model", Path("absent")),
        journal_folder=folder,
        most_turns=None,
        template_kwargs={},
        fixed=dict(fixed),
    )
    [member] = await player.play(engine, row, size=1, index="0", version=0)
    return member


def in_another_process(code):
    imports = (
        "import anyio, pathlib, test_trainer_groups as this\nfrom gym_adapters.integrations.group_journals import *\n"
    )
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    command = [sys.executable, "-c", imports + code]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)


async def test_the_trainer_s_settings_replace_the_row_s_and_an_abort_is_continued():
    engine = Client(("he", "aborted"), ("llo¶", "completed"))
    own = {"temperature": 0.1, "top_k": 2, "min_p": 0.2, "stop_token_ids": [END]}
    member = await play(engine, row=ROW | {"responses_create_params": ROW["responses_create_params"] | own})
    assert [trained_text(row) for row in member.rows] == ["hello¶"]
    sent = {"temperature": 0.5, "top_p": 1.0, "top_k": 9, "min_p": 0.2, "stop_token_ids": [7, END]}
    assert engine.asked == [sent | {"max_tokens": 20}, sent | {"max_tokens": 18}]


@pytest.mark.parametrize(("fault", "said"), [(ValueError("no logits"), "no logits"), (("he", "error"), "'error'")])
async def test_a_client_s_fault_is_tried_again_and_is_never_a_reward(fault, said, caplog):
    assert (await play(Client(fault, ("hi¶", "stop")))).rows
    member = await play(Client(fault), max_attempts=1)
    assert (member.rows, member.outcome.reward) == ([], None)
    assert said in caplog.text


def error_like(name, **fields):
    return type(name, (Exception,), fields)()


@pytest.mark.parametrize(
    "error",
    [
        ConnectionRefusedError(),
        error_like("ClientResponseError", status=503),
        error_like("RayTaskError", cause=error_like("EngineDeadError")),
    ],
)
async def test_an_outage_of_the_engine_costs_no_attempt_and_stops_the_run_if_it_lasts(error):
    assert (await play(Client(error, error, ("hi¶", "stop")), max_attempts=1)).rows
    with pytest.raises(OutageError):
        await play(Client(*[error] * 20), outage_timeout=0.1)


async def test_a_batch_s_worth_of_the_engine_s_failures_in_a_row_stops_the_run():
    failed, fine = await play(Client(ValueError("no logits")), max_attempts=1), await play(Client(("hi¶", "stop")))
    failures = EngineFailures()
    for group in [[failed, failed]] * 9 + [[failed, fine]] + [[failed, failed]] * 9:
        failures.note(group, group_size=2, groups_in_a_batch=10)
    with pytest.raises(SetupError, match="no logits"):
        failures.note([failed, failed], group_size=2, groups_in_a_batch=10)


async def test_a_finished_group_is_reused_by_a_restarted_job_under_the_same_settings_only(tmp_path):
    def text_after_a_restart(word, **fixed):
        code = f"engine = this.Client(('{word}¶', 'stop'))\n"
        code += f"member = anyio.run(this.play, engine, pathlib.Path('{tmp_path}'), this.ROW, {fixed})\n"
        return in_another_process(code + "print(member.outcome.response.output_text)").strip()

    assert text_after_a_restart("one", length=1) == "one"
    assert text_after_a_restart("two", length=1) == "one"
    assert text_after_a_restart("three", length=2) == "three"
    for expected in ("three¶", "four¶"):  # One job never gets the same rollout twice.
        member = await play(Client(("four¶", "stop")), tmp_path, fixed={"length": 2})
        assert trained_text(member.rows[0]) == expected


async def test_a_deadline_that_a_restart_adds_holds_for_the_group_that_hung(tmp_path):
    def play_with(reply, timeout):
        code = f"async def ask(*_):\n    {reply}\nengine = this.Client()\nengine.ask = ask\n"
        code += f"playing = this.play(engine, pathlib.Path('{tmp_path}'), timeout={timeout})\n"
        return in_another_process(code + "print(anyio.run(lambda: playing).outcome.failure.kind)").strip()

    play_with("this.os._exit(0)", None)
    assert play_with("await anyio.sleep(5)", 0.2) == "group_timeout"


async def test_only_our_own_files_are_deleted_and_only_when_no_process_uses_them(tmp_path):
    async with journals_in(tmp_path).claim(1, WEIGHTS, TASK) as old:
        old.path.touch()
        (notes := old.path.with_name("notes.txt")).touch()
        async with journals_in(tmp_path).claim(2, WEIGHTS, TASK):
            assert old.path.exists()
    claim = f"journals_in(pathlib.Path('{tmp_path}')).claim(3, this.WEIGHTS, this.TASK)"
    in_another_process(f"anyio.run({claim}.__aenter__)")
    assert old.path.exists()
    async with journals_in(tmp_path).claim(4, WEIGHTS, TASK):
        assert not old.path.exists() and notes.exists()
    assert sorted(each.name.split("-")[1] for each in tmp_path.glob("weights-*")) == ["1", "4"]


def test_weights_are_named_after_the_files_that_hold_them(tmp_path):
    def after_a_restart(version, **where):
        return SavedWeights(str(tmp_path), tmp_path, **where).name_of(version)

    for step in (2, 4):
        save_checkpoint(tmp_path, step)
    save_checkpoint(tmp_path / "other", 2)
    job = SavedWeights(str(tmp_path), tmp_path)
    assert job.name_of(2) == after_a_restart(2) is not None
    assert after_a_restart(2, resumed_from=tmp_path / "other/global_step_2") not in (None, job.name_of(2))
    assert (job.name_of(3), job.name_of(4)) == (None, None)  # An earlier job wrote the checkpoint of step 4.
    save_checkpoint(tmp_path, 4)
    assert job.name_of(4) == after_a_restart(4) is not None

    for file in ("model.safetensors", "pytorch_model.bin"):
        at_first = after_a_restart(0)
        (tmp_path / file).touch()
        assert after_a_restart(0) not in (None, at_first)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"enviroment": "counter"}, "Did you mean 'environment'"),
        ({}, "Give environment"),
        ({"environment": "counter", "judges": {"grader": "localhost"}}, "judges.grader: give its url"),
        ({"environment": "counter", "judges": None}, "judges must map"),
        ({"environment": "counter", "sampling": 3}, "sampling must map"),
        ({"environment": "counter", "max_steps": "8"}, "max_steps must be a whole number"),
        ({"environment": "counter", "max_steps": 0}, "max_steps must be a whole number"),
        ({"environment": "counter", "timeout": "60"}, "timeout must be a number"),
        ({"environment": "counter", "agent": 3}, "Give agent"),
        ({"environment": "counter", "journal": 3}, "Give journal"),
        ({"environment": "counter", "journal": "false"}, "Give journal"),
    ],
)
def test_wrong_options_are_named(options, said):
    with pytest.raises(InputError, match=said):
        TrainerOptions.checked(options)


def test_the_journal_s_folder_may_be_a_path(tmp_path):
    options = TrainerOptions.checked({"environment": "counter", "journal": tmp_path})
    assert options.journal_folder(Path("checkpoints")) == tmp_path


async def test_a_served_environment_is_named_by_its_url(cluster):
    url = cluster.lay_out().start().urls["resources"]
    member = await play(Client(("hi¶", "stop")), environment=url, row=ROW | counter_row("a"))
    assert member.outcome.failure is None and member.rows


async def test_a_server_is_waited_for_once_it_has_been_reached(cluster):
    def play_at(url, **options):
        return play(Client(("hi¶", "stop")), environment=url, row=ROW | counter_row("a"), **options)

    with pytest.raises(SetupError, match="Check the resources URL"):
        await play_at(f"http://127.0.0.1:{free_port()}/never")
    url = cluster.lay_out().start("resources").urls["resources"]
    await play_at(url)
    cluster.kill("resources")
    with pytest.raises(OutageError):
        await play_at(url, outage_timeout=0.1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, cluster.start, "resources")
        assert (await play_at(url)).rows


@pytest.mark.parametrize("black", [-1, 1])
async def test_seats_with_rewards_of_their_own_are_refused_even_in_a_draw(tmp_path, black):
    (tmp_path / "duel.py").write_text(DUEL)
    code = {"environment": f"{tmp_path}/duel.py:Duel", "agent": f"{tmp_path}/duel.py:Both"}
    with pytest.raises(InputError, match="rewards of their own"):
        await play(Client(("x¶", "stop"), ("y¶", "stop")), row=ROW | {"black": black}, **code)
