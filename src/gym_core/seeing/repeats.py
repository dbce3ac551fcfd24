"""Results that have the task and rollout index of an earlier one, as when two files were joined."""

from attrs import define, field

from gym_core.rollout.results import is_index
from gym_core.strict_json import JsonObject


@define
class Repeats:
    count: int = 0
    _seen: set[tuple[int, int]] = field(factory=set)

    def add(self, result: JsonObject) -> None:
        task, member = result.get("_ng_task_index"), result.get("_ng_rollout_index")
        if is_index(task) and is_index(member):
            self.count += (task, member) in self._seen
            self._seen.add((task, member))
