"""The synthetic rollout that both sides of the capture benchmark store."""

import random
from array import array

TOKENS_PER_TURN = 512


def turns(count, seed=0):
    """For each turn: 256 new prompt ids, 256 sampled ids and their float32 logprobs."""
    rng, half = random.Random(seed), TOKENS_PER_TURN // 2
    return [
        (
            rng.choices(range(150_000), k=half),
            rng.choices(range(150_000), k=half),
            array("f", (-rng.expovariate(1) for _ in range(half))).tolist(),
        )
        for _ in range(count)
    ]
