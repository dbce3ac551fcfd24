"""GRPO in plain torch: a tiny random model learns to guess numbers from hints. Kill it, and run it again.

python examples/grpo.py results/grpo

The rollouts advance in rounds, so timing decides nothing, and a resumed run ends with the very same weights.
Games outlast a step: they are cut for each update and checkpoint, and carry on under the new weights.
"""

import argparse
import hashlib
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from gym_adapters import Rollouts
from gym_adapters.bundled.resources_servers.guess_number.app import GuessNumber
from gym_adapters.engines import TransformersEngine
from gym_adapters.formats import padded

ROW = {"responses_create_params": {"input": "Guess my number from 1 to 10.", "max_output_tokens": 1}}
WORDS = ["<pad>", "?", "system", "user", "assistant", "my", "a", "low.", "high.", *map(str, range(1, 11))]
# A message from the game is shown by its second word, as in "Too low."
TEMPLATE = (
    "{% for m in messages %}"
    "{{ m.content if m.role == 'assistant' else ' user %s assistant ' % m.content.split()[1] }}"
    "{% endfor %}"
)
GROUPS, SIZE, ROUNDS = 8, 8, 3


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(WORDS), initializer_range=0.1, bos_token_id=None, eos_token_id=None, **sizes)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return LlamaForCausalLM(config).eval(), PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)


def win_rate(engine, games):
    with Rollouts(GuessNumber, engine, journal=None, seed=1) as rollouts:
        for _ in range(games):
            rollouts.submit(ROW)
        outcomes = [group.outcomes[0] for group in rollouts.take(games)]
    if failures := [each.failure for each in outcomes if each.failure]:
        raise SystemExit(f"{len(failures)} of {games} games failed, so there is no win rate: {failures[0].message}")
    return sum(each.reward for each in outcomes) / games


def update(model, optimizer, groups):
    advantages = {name: value for group in groups for name, value in group.advantages().items()}
    batch = padded([row for group in groups for row in group.training_rows()], pad_id=0)
    advantage = torch.tensor([advantages[name] for name in batch["rollout_ids"]])[:, None]
    everything = model(batch["input_ids"]).logits[:, :-1].log_softmax(-1)
    logprobs = everything.gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    ratio = (logprobs - batch["logprobs"][:, 1:]).exp()  # Early turns were sampled by the weights before these.
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    entropy, mask = -(everything.exp() * everything).sum(-1), batch["token_mask"][:, 1:]
    optimizer.zero_grad()
    (-((gain + 0.02 * entropy) * mask).sum() / mask.sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return float(batch["rewards"].mean())


def train(folder, steps, games):
    torch.set_num_threads(1)
    model, tokenizer = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    engine = TransformersEngine(model, tokenizer, max_batch=1)  # A reply's last bits depend on its batch.
    saved = max(folder.glob("step-*/trainer.pt"), default=None)
    state = torch.load(saved) if saved else {"curve": [], "counts": [], "before": win_rate(engine, games)}
    curve, counts = state["curve"], state["counts"]
    if saved:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    folder.mkdir(parents=True, exist_ok=True)
    options = {"concurrency": 256, "version": len(curve), "max_staleness": 1, "overwrite": not saved}
    with Rollouts(GuessNumber, engine, journal=folder / "rollouts.journal", **options) as rollouts:
        if saved:
            restored = rollouts.restore(saved.parent / "rollouts")
            print(f"resumed at step {len(curve)} with {len(restored.continued)} games under way", flush=True)
        rollouts.pause()
        for step in range(len(curve) + 1, steps + 1):
            for _ in range(GROUPS):
                rollouts.submit(ROW, size=SIZE)
            for _ in range(ROUNDS):
                rollouts.advance()
            groups = sorted(rollouts.take(1000), key=lambda group: int(group.id))  # In a pause: all that have ended.
            curve.append(update(model, optimizer, groups) if groups else None)
            trained = {row.rollout_id for group in groups for row in group.training_rows()}
            counts.append((len(trained), SIZE * len(groups)))
            rollouts.acknowledge(*groups)
            rollouts.set_version(step)

            here = folder / f"step-{step:05}"
            shutil.rmtree(here, ignore_errors=True)  # What a kill left half written.
            rollouts.checkpoint(here / "rollouts")
            torch.save(state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, here / "draft")
            (here / "draft").rename(here / "trainer.pt")  # This publishes the step.
            shutil.rmtree(folder / f"step-{step - 1:05}", ignore_errors=True)
            print(f"step {step}: {len(groups)} groups, {rollouts.progress.running} games carried over", flush=True)

    for start in range(0, len(curve), 20):
        rewards = [each for each in curve[start : start + 20] if each is not None] or [0.0]
        mean = sum(rewards) / len(rewards)
        trained, ended = map(sum, zip(*counts[start : start + 20], strict=True))
        note = f"  ({1 - trained / ended:.1%} failed or stale, and left out)" if trained < ended else ""
        print(f"steps {start + 1:3}-{min(start + 20, len(curve)):3}  {mean:.2f}  {'#' * round(40 * mean)}{note}")
    print(f"win rate on {games} fresh games: {state['before']:.3f} before, {win_rate(engine, games):.3f} after")
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--games", type=int, default=500)
    train(**vars(parser.parse_args()))
