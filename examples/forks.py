"""Tree-search RL: the tiny model of grpo.py learns to guess numbers, from games and from forks of them.

python examples/forks.py

Each step plays a few games, and forks each at a random turn. A fork's members share all that came before, so their
advantages say which guess was the better one in that very position.
"""

import argparse
import random

import torch
from grpo import ROW, make_model, update, win_rate

from gym_adapters import Rollouts
from gym_adapters.bundled.resources_servers.guess_number.app import GuessNumber
from gym_adapters.engines import TransformersEngine

TASKS, GAMES, LEAVES = 4, 4, 4


def play(rollouts, rng):
    """The groups of one step: the games of each task, and a fork of each game that took more than one guess."""
    for _ in range(TASKS):
        rollouts.submit(ROW, size=GAMES)
    trunks = rollouts.take(TASKS)
    rows = [row for group in trunks for row in group.training_rows() if len(row.calls) > 1]
    for row in rows:
        rollouts.fork(row.rollout_id, turn=rng.randrange(1, len(row.calls)), size=LEAVES)
    return trunks + (rollouts.take(len(rows)) if rows else [])


def train(steps, games):
    torch.set_num_threads(1)
    model, tokenizer = make_model()
    optimizer, rng = torch.optim.Adam(model.parameters(), lr=1e-3), random.Random(0)
    engine = TransformersEngine(model, tokenizer)
    before = win_rate(engine, games)
    with Rollouts(GuessNumber, engine, journal=None, keep_steps=True, version=0) as rollouts:
        for step in range(1, steps + 1):
            groups = play(rollouts, rng)
            rollouts.pause()
            reward = update(model, optimizer, groups)
            rollouts.acknowledge(*groups)
            rollouts.set_version(step)
            rollouts.resume()
            if step % 20 == 0:
                print(f"step {step:3}  {reward:.2f}  {'#' * round(40 * reward)}", flush=True)
        progress = rollouts.progress
    print(f"model calls: {progress.new_turns} made, {progress.reused_turns} spared by forks")
    print(f"win rate on {games} fresh games: {before:.3f} before, {win_rate(engine, games):.3f} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--games", type=int, default=500)
    train(**vars(parser.parse_args()))
