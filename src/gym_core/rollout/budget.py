"""The most tokens that a run may use, over all its processes.

Once they are spent no model call begins. Those under way finish and are saved, since they are paid for.
"""

from attrs import define

from gym_core.errors import BudgetError
from gym_core.records import Put
from gym_core.rollout.actions import MODEL_CALL, SERVED_RUN

OWNER, SLOT = "run", "tokens"
UNCOUNTED = "A reply came with no token counts. Such replies do not count towards --max-tokens-total."


@define
class Budget:
    limit: int
    spent: int = 0
    has_refused: bool = False
    uncounted: int = 0
    """Replies of this process that did not say their tokens."""

    def spend(self, tokens: int) -> Put:
        self.spent += tokens
        self.uncounted += not tokens
        return Put(OWNER, SLOT, b"%d" % self.spent)

    def refuses(self, step_name: str) -> bool:
        is_refused = self.spent >= self.limit and step_name in (MODEL_CALL, SERVED_RUN)
        self.has_refused |= is_refused
        return is_refused

    @property
    def error(self) -> BudgetError:
        return BudgetError(
            f"The run has used {self.spent:,} tokens, and --max-tokens-total is {self.limit:,}. Every finished step "
            "is saved: to continue, run the same command with a larger budget or with none."
        )
