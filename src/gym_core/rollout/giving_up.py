"""When a model has left a game before its end. Where steps cost something or a loss is near, that must not pay."""

import math
from itertools import groupby

from gym_core import items
from gym_core.model_call import Response


def steps_avoided(response: Response, steps_taken: int) -> float:
    """Of a game that is not over.

    At the run's limit on turns, they are the turns that made no step. Any other end is the model's own doing, such as
    actions that cannot be read, a call that is cut off or a full context, and avoids all the rest.
    """
    if response.truncated != "max_steps":
        return math.inf
    turns = sum(is_the_models for is_the_models, _ in groupby(response.output, items.is_model_output))
    return max(turns - steps_taken, 0)
