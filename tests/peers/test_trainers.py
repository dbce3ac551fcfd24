"""Real training: the plain-torch example, TRL's trainers, and the array formats."""

import copy
import itertools
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from attrs import evolve

from gym_adapters import Agent, Resources, ResourcesServer, Rollouts
from gym_adapters.engines.transformers import DEFAULT_MODEL
from gym_adapters.formats import nemo_rl_result, padded
from gym_core import InputError, SetupError, TrainingRow
from gym_core.capture.experts import RoutedExperts
from support.cluster import counter_row
from support.command import read_jsonl
from support.docs import example
from support.harness import bundled, row
from support.tokens import ToyEngine, experts_at

ROOT = Path(__file__).parents[2]


def grpo(folder, *options):
    command = [sys.executable, ROOT / "examples/grpo.py", folder, *map(str, options)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.timeout(900)
def test_the_example_learns(tmp_path):
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 150
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", grpo(tmp_path).communicate()[0]).groups()
    assert float(before) < 0.3 and float(after) > 0.9


def test_the_example_ends_with_the_same_weights_however_it_is_killed(tmp_path):
    options, rng, said = ["--steps", 12, "--games", 8], random.Random(0), ""
    unbroken = grpo(tmp_path / "whole", *options).communicate()[0]
    for _ in range(4):
        with grpo(tmp_path / "broken", *options) as process:
            said += process.stdout.readline() + process.stdout.readline()
            time.sleep(rng.uniform(0, 1))  # Chooses the point of the kill.
            process.kill()
        assert process.returncode == -signal.SIGKILL
    said += grpo(tmp_path / "broken", *options).communicate()[0]
    assert said.splitlines()[-1] == unbroken.splitlines()[-1] and said.splitlines()[-1].startswith("weights ")
    under_way = re.findall(r"with (\d+) games under way", said)
    assert len(under_way) == 4 and all(map(int, under_way))


@pytest.mark.timeout(600)
def test_grpo_trainer_resumes_with_no_task_skipped_or_repeated(tmp_path):
    def train(*arguments):
        command = [sys.executable, ROOT / "tests/support/trl_run.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    killed = train("1")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = train()
    assert resumed.returncode == 0, resumed.stderr
    steps, tasks = zip(*read_jsonl(tmp_path / "events.log"), strict=True)
    assert (steps, sorted(tasks)) == ((0, 1, 2), [[5, 5], [6, 6], [7, 7]])
    norms = json.loads(resumed.stdout.splitlines()[-1])
    assert len(norms) == 3 and max(norms) > 0


class Broken(Resources):
    def verify(self, response):
        raise RuntimeError("the grader is down")


class Lengths(Resources):
    """Two turns. Its rewards differ from one rollout to the next."""

    scores = itertools.count()
    turns = 0

    def respond(self, message):
        self.turns += 1
        return "Again.", self.turns == 2

    def verify(self, response):
        return next(self.scores)


class Rivals(Resources):
    def verify(self, response):
        return {"reward": 0, "seat_rewards": {"first": 1, "second": self.task["second"]}}


class Apart(Agent):
    async def run(self, episode):
        for seat in ("first", "second"):
            await episode.model(f"You are the {seat}.", seat=seat)
        return "Done."


TEMPLATE = (
    "{% if mood %}Be {{ mood }}.{% endif %}{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(DEFAULT_MODEL, chat_template=TEMPLATE)


def tiny_model(tokenizer):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **shape))


@pytest.fixture
def train_one_step(tokenizer, tmp_path):
    """Trains a tiny random model with the real trainer. Returns the model as it sampled, and what the hook gave."""
    from trl import GRPOConfig, GRPOTrainer

    from gym_adapters.integrations.trl import dataset_of

    def train(rollouts, task, further_rewards=(), **settings):
        model, given = tiny_model(tokenizer), {}

        def rollout_func(prompts, trainer):
            given.update(rollouts.rollout_func(prompts, trainer))
            return dict(given)

        sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": 1, "max_completion_length": 6}
        args = GRPOConfig(tempfile.mkdtemp(dir=tmp_path), learning_rate=0, **ON_A_CPU, **sizes, **settings)
        rewards = [rollouts.reward, *further_rewards]
        hooks = {"rollout_func": rollout_func, "reward_funcs": rewards, "callbacks": [rollouts]}
        GRPOTrainer(model, args=args, train_dataset=dataset_of([task]), processing_class=tokenizer, **hooks).train()
        return model.eval(), given

    return train


@pytest.mark.smoke
def test_grpo_trainer_s_settings_give_what_transformers_itself_samples(train_one_step, tokenizer):
    import torch

    from gym_adapters.integrations.trl import GRPORollouts

    settings = {"chat_template_kwargs": {"mood": "brief"}, "generation_kwargs": {"top_k": 1}, "repetition_penalty": 3.0}
    model, given = train_one_step(GRPORollouts(Lengths), row(), **settings)
    prompt, completion = torch.tensor(given["prompt_ids"][:1]), given["completion_ids"][0]
    assert (tokenizer.decode(prompt[0]).startswith("Be brief."), sum(given["env_mask"][0])) == (True, 12)

    def greedy(**penalty):
        return model.generate(prompt, max_new_tokens=6, do_sample=False, **penalty)[0, -6:].tolist()

    assert completion[:6] == greedy(repetition_penalty=3.0) != greedy()
    with pytest.raises(SetupError, match=r"failed every rollout.*num_beams"):
        train_one_step(GRPORollouts(Lengths), row(), generation_kwargs={"num_beams": 2})


@pytest.mark.smoke
def test_a_plain_grpo_trainer_loses_no_branch_and_no_seat_s_reward(train_one_step):
    from gym_adapters.integrations.trl import GRPORollouts

    with pytest.raises(InputError, match=r"has 2 branches.*EnvironmentTrainer"):
        train_one_step(GRPORollouts(Lengths, agent=Apart), row())
    with pytest.raises(InputError, match="rewards of their own"):
        train_one_step(GRPORollouts(Rivals, agent=Apart), row(second=-1))
    _, given = train_one_step(GRPORollouts(Rivals, agent=Apart), row(second=None))
    assert given["environment_reward"] == [1, 1]


@pytest.mark.smoke
def test_a_plain_grpo_trainer_takes_no_reward_function_that_could_score_a_failure(train_one_step):
    from gym_adapters.integrations.trl import GRPORollouts

    with pytest.raises(InputError, match=r"score a failed rollout.*EnvironmentTrainer"):
        train_one_step(GRPORollouts(Broken), row(), [lambda completions, **_: [1.0] * len(completions)])


@pytest.mark.smoke
def test_a_temperature_that_the_loss_does_not_assume_is_refused(train_one_step):
    from gym_adapters.integrations.trl import GRPORollouts

    with pytest.raises(InputError, match=r"at temperature 0\.5"):
        train_one_step(GRPORollouts(Lengths, sampling={"temperature": 0.5}), row())
    with pytest.raises(InputError, match=r"at temperature 0\.5"):
        train_one_step(GRPORollouts(Lengths), row(), generation_kwargs={"temperature": 0.5})
    train_one_step(GRPORollouts(Lengths, sampling={"temperature": 0.5}), row(), temperature=0.5)


class Uneven(Agent):
    """Its rollouts have one, two, three and one branches, of different lengths."""

    async def run(self, episode):
        for branch in range(int(episode.rollout_id[-1]) % 3 + 1):
            await episode.model("Go on. " * (3 - branch), max_output_tokens=2 + branch)
        return episode.rollout_id


@pytest.mark.smoke
@pytest.mark.parametrize("settings", [{}, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}])
def test_the_environment_trainer_s_step_is_the_gradient_of_every_branch(tokenizer, tmp_path, settings):
    import torch
    from trl import GRPOConfig

    from gym_adapters.integrations.trl import EnvironmentTrainer, GRPORollouts, dataset_of

    model, outcomes, judged = tiny_model(tokenizer), [], []
    before = copy.deepcopy(model)

    def further_reward(completions, **_):
        judged.append(len(completions))
        return [0.0] * len(completions)

    plain_step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "scale_rewards": "none"}
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4} | settings
    trainer = EnvironmentTrainer(
        model,
        rollouts=GRPORollouts(Lengths, agent=Uneven, on_outcome=outcomes.append),
        reward_funcs=further_reward,
        args=GRPOConfig(str(tmp_path), logging_steps=1, **ON_A_CPU, **plain_step, **sizes),
        train_dataset=dataset_of([row()]),
        processing_class=tokenizer,
    )
    trainer.train()

    rows = [each for outcome in outcomes for each in outcome.training_rows()]
    baseline = sum(outcome.reward for outcome in outcomes) / 4
    assert (len(rows), judged, trainer.state.log_history[0]["reward"]) == (7, [4], baseline)
    gain = 0
    for each in rows:
        ids, mask = torch.tensor(each.token_ids), torch.tensor(each.token_mask[1:])
        logprobs = before(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        gain += (each.reward - baseline) * (logprobs * mask).sum()
    (gain / sum(sum(each.token_mask) for each in rows)).backward()
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(new - old, old.grad, atol=1e-5, rtol=1e-3)
    assert max(old.grad.abs().max() for old in before.parameters()) > 1e-2


class Patchy(Resources):
    """Under `Uneven`, a group's rollouts get 5, a failure, 6 and 7."""

    def verify(self, response):
        return {"0": 5, "2": 6, "3": 7}[response.output_text[-1]]


class Stop(Exception):
    pass


@pytest.fixture
def trainer_of(tokenizer, tmp_path):
    from trl import GRPOConfig

    from gym_adapters.integrations.trl import EnvironmentTrainer, dataset_of

    def make(rollouts, model=None, reward_funcs=(), size=4, **settings):
        sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "num_generations": size}
        settings = {"max_steps": 1, "max_completion_length": 3, "logging_steps": 1, "save_strategy": "no"} | settings
        data = dataset_of([row()])
        return EnvironmentTrainer(
            model or tiny_model(tokenizer),
            rollouts=rollouts,
            reward_funcs=reward_funcs,
            args=GRPOConfig(str(tmp_path), **ON_A_CPU, **sizes, **settings),
            train_dataset=data,
            eval_dataset=data,
            processing_class=tokenizer,
        )

    return make


def test_a_further_reward_does_not_score_a_failed_rollout(trainer_of):
    from gym_adapters.integrations.trl import GRPORollouts

    def bonus(completions, **_):
        return [1.0] * len(completions)

    rollouts = GRPORollouts(Patchy, agent=Uneven)
    trainer = trainer_of(rollouts, reward_funcs=bonus, scale_rewards="none", eval_strategy="epoch")
    trainer.train()
    assert list(trainer._logs["advantages"])[-4:] == [-1, 0, 0, 1]
    logged = {name: value for line in trainer.state.log_history for name, value in line.items()}
    assert (logged["reward"], logged["eval_reward"]) == (7, 7)


@pytest.mark.parametrize(
    ("change", "is_reused"), [("nothing", True), ("size", True), ("weights", False), ("temperature", False)]
)
def test_a_restart_reuses_only_what_fits_it(trainer_of, tokenizer, change, is_reused):
    from gym_adapters.integrations.trl import GRPORollouts

    def rewards_before_a_crash(**settings):
        def crash(completions, environment_reward, **_):
            assert len(completions) == len(environment_reward)
            raise Stop(*environment_reward)

        rollouts = GRPORollouts(Lengths)
        with pytest.raises(Stop) as stopped:
            trainer_of(rollouts, reward_funcs=crash, **settings).train()
        rollouts.close()
        return stopped.value.args

    other = tiny_model(tokenizer)
    other.model.norm.weight.data[0] += 1e-3
    settings = {"size": {"size": 2}, "weights": {"model": other}, "temperature": {"temperature": 0.5}}.get(change, {})
    before, after = rewards_before_a_crash(), rewards_before_a_crash(**settings)
    assert (after == before[: settings.get("size", 4)]) if is_reused else not set(before) & set(after)


def test_a_restart_from_a_checkpoint_reuses_the_step_after_it(trainer_of):
    from gym_adapters.integrations.trl import GRPORollouts

    def crash(environment_reward, trainer_state, **_):
        if trainer_state.global_step:
            raise Stop(*environment_reward)
        return [0.0] * len(environment_reward)

    rewards = []
    for is_resumed in (False, True):
        rollouts = GRPORollouts(Lengths)
        trainer = trainer_of(rollouts, reward_funcs=crash, max_steps=2, learning_rate=0.01, save_strategy="epoch")
        with pytest.raises(Stop) as stopped:
            trainer.train(resume_from_checkpoint=is_resumed)
        rollouts.close()
        rewards.append(stopped.value.args)
    assert rewards[0] == rewards[1]


def test_branches_and_failures_train_with_a_reference_model_and_several_iterations(trainer_of, tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM

    from gym_adapters.integrations.trl import GRPORollouts

    tiny_model(tokenizer).save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    settings = {"beta": 0.1, "num_iterations": 2, "max_steps": 4, "eval_strategy": "steps", "eval_steps": 1}
    outcomes = []
    rollouts = GRPORollouts(Patchy, agent=Uneven, on_outcome=outcomes.append)
    trainer = trainer_of(rollouts, model, learning_rate=0.01, **settings)
    trainer.train()
    steps = [line for line in trainer.state.log_history if "kl" in line]
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-6) and all(line["kl"] > 1e-5 for line in steps[1:])
    assert all(0 < line["grad_norm"] < 100 for line in steps)
    assert len(outcomes) == 4 * (2 + 4)  # Two batches to train on, and four evaluations.


@pytest.fixture
def doors(tmp_path, monkeypatch):
    """The tutorial's environment, which the recipes import."""
    (tmp_path / "doors.py").write_text(example("docs/tutorial.md", "class Doors("))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("doors", None)


def test_the_recipe_trains_a_step_on_each_task(doors, tokenizer, tmp_path):
    tiny_model(tokenizer).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    recipe = example("docs/trl.md", "GRPORollouts(Doors").replace(DEFAULT_MODEL, "model")
    recipe = recipe.replace('GRPOConfig("out"', 'GRPOConfig("out", num_train_epochs=1, logging_steps=1, **ON_A_CPU')
    exec(recipe, names := {"ON_A_CPU": ON_A_CPU})
    steps = [line for line in names["trainer"].state.log_history if "reward" in line]
    assert len(steps) == len(names["rows"])
    assert all(0 <= step["reward"] <= 1 and step["completions/mean_length"] > 0 for step in steps)


@contextmanager
def loop_of(loop_class, task, tokenizer, folder):
    """TRL's own loop and sampling code. Only its POST to vLLM is answered here."""
    from trl import AsyncGRPOConfig

    from gym_adapters.integrations.trl import dataset_of

    class Loop(loop_class):
        async def _post(self, path, payload, timeout):
            self.asked.append(payload)
            ids = [100 + len(self.asked), tokenizer.eos_token_id]
            content = [{"logprob": -0.5, "top_logprobs": [{"token_id": each, "logprob": -0.5}]} for each in ids]
            mask = [[each, 7] for each in ids]
            return {"choices": [{"token_ids": ids, "logprobs": {"content": content}, "sampling_mask": mask}]}

    settings = {"temperature": 0.7, "top_k": 2, "chat_template_kwargs": {"mood": "brief"}}
    config = AsyncGRPOConfig(str(folder), score_centering=True, num_sampler_logprobs=1, **settings, **ON_A_CPU)
    queues = dict.fromkeys(["rollout_buffer", "failed_event", "exception_info_queue", "metrics_queue"])
    values = dict.fromkeys(["model_version_value", "token_allowance", "heartbeat_value"], SimpleNamespace(value=0))
    made = Loop(config, "m", dataset_of([task]), [], tokenizer, [tokenizer.eos_token_id], **queues, **values)
    made.asked = []
    with closing(made._loop):
        yield made


@pytest.fixture
def loop(tokenizer, tmp_path):
    from gym_adapters.integrations.trl import EnvironmentLoop

    class Loop(EnvironmentLoop):
        environment = Lengths

    with loop_of(Loop, row(), tokenizer, tmp_path) as made:
        yield made


@pytest.mark.anyio
async def test_the_asynchronous_recipe_s_loop_plays_a_game(doors, tokenizer, tmp_path):
    exec(example("docs/trl.md", "loop_cls"), names := {"__name__": "recipe"})  # tests/engines trains with it.
    task = {"prompt": "Pick a number from 1 to 3.", "doors": 3}
    with loop_of(names["Trainer"].loop_cls, task, tokenizer, tmp_path) as loop:
        rollout = await loop.generate_one(loop.dataset[0]["prompt"], [])
    assert (len(rollout.turns), rollout.reward) == (3, 0)  # The stand-in for vLLM never says a number.


@pytest.mark.smoke
@pytest.mark.anyio
@pytest.mark.parametrize(("options", "branches"), [({}, 1), ({"agent": Apart}, 2)])
async def test_asynchronous_trainer_gets_every_branch_with_its_masks(loop, tokenizer, options, branches):
    from trl.trainer.async_grpo_trainer import _chain_to_sequences

    loop.options = options
    rollout = await loop.generate_one(loop.dataset[0]["prompt"], [], group_id=4)
    assert [turn.prompt_ids for turn in rollout.turns] == [each["token_ids"] for each in loop.asked]
    assert all(tokenizer.decode(each["token_ids"]).startswith("Be brief.") for each in loop.asked)
    assert [each["sampling_params"]["temperature"] for each in loop.asked] == [0.7, 0.7]

    sequences, _ = _chain_to_sequences(rollout)
    trained = [
        (each.input_ids[at], each.sampling_mask[at], each.sampler_logprobs[at])
        for each in sequences
        for at, is_trained in enumerate(each.completion_mask)
        if is_trained
    ]
    sampled = [101, tokenizer.eos_token_id, 102, tokenizer.eos_token_id]
    assert (len(sequences), trained) == (branches, [(each, [each, 7], {each: -0.5}) for each in sampled])


@pytest.mark.smoke
@pytest.mark.anyio
async def test_asynchronous_trainer_gets_no_reward_for_a_failure_and_one_for_each_rollout(loop):
    from gym_adapters.integrations.trl import dataset_of

    loop.environment = Broken
    failed = await loop.generate_one(loop.dataset[0]["prompt"], [])
    assert (failed.turns, failed.reward) == ([], None)

    loop.environment, loop.options = Rivals, {"agent": Apart}
    one_seat, both = (each["prompt"] for each in dataset_of([row(second=None), row(second=-1)]))
    rollout = await loop.generate_one(one_seat, [])
    assert (len(rollout.turns), rollout.reward) == (1, 1)
    with pytest.raises(InputError, match="rewards of their own"):
        await loop.generate_one(both, [])
    loop.options = {"sampling": {"top_k": 5}}
    with pytest.raises(InputError, match="Move top_k from options"):
        await loop.generate_one(one_seat, [])


@pytest.mark.smoke
@pytest.mark.anyio
async def test_asynchronous_trainer_s_further_reward_does_not_score_a_failure(loop):
    from trl.trainer.async_grpo_trainer import RolloutGroup

    loop.reward_funcs, loop.reward_func_names = [lambda **_: [1.0] * 3], ["bonus", "rollout"]
    each = dict.fromkeys(["prompts", "completions", "completions_ids", "completions_sequences"], ((),) * 3)
    counts = dict.fromkeys(["tool_call_counts", "tool_failure_counts", "env_rewards"], ())
    place = dict.fromkeys(["model_version", "group_id", "row_index"], 0)
    group = RolloutGroup(reward_kwargs={}, rollout_rewards=[5, None, 7], **each, **counts, **place)
    await loop._score_group(group)
    assert loop.compute_advantages(group).tolist() == pytest.approx([-1, 0, 1])


@pytest.mark.smoke
@pytest.mark.anyio
@pytest.mark.parametrize("own_limit", [{}, {"max_output_tokens": 50}])
@pytest.mark.parametrize(("length", "turns"), [(3, 2), (2, 1)])
async def test_asynchronous_trainer_s_limit_ends_a_reply_and_not_the_game(loop, own_limit, length, turns):
    """Only a full window cuts a reply that is shorter."""
    from trl.trainer.async_grpo_trainer import TurnRecord

    async def generate_one_turn(prompt_ids):
        return TurnRecord(prompt_ids, [100] * length, [-0.5] * length)

    loop.generate_one_turn, loop.options = generate_one_turn, {"sampling": own_limit}
    loop.config.max_completion_length = 3
    assert len((await loop.generate_one(loop.dataset[0]["prompt"], [])).turns) == turns


@pytest.mark.smoke
@pytest.mark.anyio
async def test_asynchronous_trainer_scores_a_rollout_that_fills_the_window(loop):
    sample, refusal = loop.generate_one_turn, Exception()
    refusal.message = json.dumps({"error": {"message": "max_tokens must be at least 1, got 0.", "code": 400}})

    async def generate_one_turn(prompt_ids):
        if loop.asked:
            raise refusal
        return await sample(prompt_ids)

    loop.generate_one_turn = generate_one_turn
    filled, never_fitted = [await loop.generate_one(loop.dataset[0]["prompt"], []) for _ in range(2)]
    assert (len(filled.turns), filled.reward is None, never_fitted.reward) == (1, False, None)


@pytest.mark.smoke
@pytest.mark.anyio
async def test_asynchronous_trainer_waits_for_vllm_and_stops_if_that_fails_everything(loop):
    errors, sample, prompt = [ConnectionRefusedError()] * 2, loop.generate_one_turn, loop.dataset[0]["prompt"]

    async def generate_one_turn(prompt_ids):
        if errors:
            raise errors.pop()
        return await sample(prompt_ids)

    loop.generate_one_turn, loop.options, loop.config.num_generations = generate_one_turn, {"max_attempts": 1}, 2
    assert (await loop.generate_one(prompt, [])).turns
    errors += [ValueError("no logits")] * 16
    for _ in range(15):
        assert (await loop.generate_one(prompt, [])).reward is None
    with pytest.raises(SetupError, match="no logits"):
        await loop.generate_one(prompt, [])


@pytest.mark.smoke
@pytest.mark.anyio
async def test_asynchronous_trainer_waits_for_a_resources_server_that_it_has_reached(loop, cluster):
    from gym_adapters.integrations.trl import dataset_of

    async def play():
        rewards.append((await loop.generate_one(dataset_of([counter_row("a")])[0]["prompt"], [])).reward)

    loop.environment, rewards = ResourcesServer(cluster.lay_out().start("resources").urls["resources"]), []
    await play()
    cluster.kill("resources")
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(play)
        await anyio.to_thread.run_sync(cluster.start, "resources")
    assert len(rewards) == 4 and None not in rewards


@pytest.mark.smoke
@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_arrays(arrays):
    with Rollouts(bundled("guess_number")[0], ToyEngine("0"), journal=None) as rollouts:
        for guesses in (1, 2):
            rollouts.submit(row(guesses=guesses), group_id=f"of-{guesses}")
        short, long = (group.training_rows()[0] for group in sorted(rollouts.take(2), key=lambda group: group.id))
    batch, gap = padded([short, long], pad_id=999, arrays=arrays), len(long.token_ids) - len(short.token_ids)
    assert batch["input_ids"].tolist() == [short.token_ids + [999] * gap, long.token_ids]
    assert (batch["token_mask"].sum(1).tolist(), batch["group_ids"]) == ([2, 4], ["of-1", "of-2"])
    assert (batch["logprobs"][1].tolist(), batch["attention_mask"][0].sum()) == (long.logprobs, len(short.token_ids))

    routed = [evolve(each, routed_experts=RoutedExperts.of(experts_at(each.token_ids))) for each in (short, long)]
    assert padded(routed, pad_id=0, arrays=arrays)["routed_experts"][1, :-1].tolist() == experts_at(long.token_ids)

    log = nemo_rl_result(long, arrays=arrays)["message_log"]
    assert [each["role"] for each in log] == ["user", "assistant"] * 2
    assert [token for each in log for token in each["token_ids"].tolist()] == long.token_ids
    with pytest.raises(InputError, match="cannot be trained on: masked"):
        padded([TrainingRow(rollout_id="0-0", branch=0, reward=None, untrainable="masked")], pad_id=0)
