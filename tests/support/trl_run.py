"""Trains the default model with TRL in the working directory. With an argument, it kills itself in that step."""

import json
import os
import signal
import sys
from pathlib import Path

from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from gym_adapters.bundled.resources_servers.guess_number.app import GuessNumber
from gym_adapters.engines.transformers import DEFAULT_MODEL
from gym_adapters.integrations.trl import GRPORollouts, dataset_of


def log(*event):
    with Path("events.log").open("a") as file:
        file.write(json.dumps(event) + "\n")


class Doomed(GuessNumber):
    def respond(self, message):
        if sys.argv[1:] == [str(trainer.state.global_step)] and self.state.guesses_used:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().respond(message)[0], self.state.guesses_used == 2

    def verify(self, response):
        return sum(json.dumps(response.output_text).encode()) / 1000  # Rewards must differ for the weights to move.


def rollout_func(prompts, trainer):
    fields = rollouts.rollout_func(prompts, trainer)
    log(trainer.state.global_step, [json.loads(each[0]["content"])["highest"] for each in prompts])
    return fields


request = {"input": "Guess my number.", "max_output_tokens": 3}
rows = [{"responses_create_params": request, "highest": highest} for highest in (5, 6, 7)]
cheap = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "optim": "sgd", "report_to": "none"}
sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "num_train_epochs": 1}
rollouts = GRPORollouts(Doomed)
trainer = GRPOTrainer(
    DEFAULT_MODEL,
    args=GRPOConfig("out", save_steps=1, logging_steps=1, save_total_limit=1, learning_rate=1e-3, **cheap, **sizes),
    train_dataset=dataset_of(rows),
    rollout_func=rollout_func,
    reward_funcs=rollouts.reward,
    callbacks=[rollouts],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if Path("out").is_dir() else None)
print(json.dumps([each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each]))
