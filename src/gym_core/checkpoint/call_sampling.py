"""The sampling values that a trainer sets for all of a rollout's model calls, in NeMo Gym's two spellings."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from gym_core import strict_json
from gym_core.checkpoint.messages import Strict, parsed
from gym_core.errors import InputError
from gym_core.strict_json import JsonObject

ROW_KEY = "_ng_model_sampling"
UNTRAINED = "null"
"""In place of values in a path: the call is a judge's, say, which keeps its own settings and is not trained on."""

_LIMIT = "max_output_tokens"


class CallSampling(Strict):
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None

    @classmethod
    def in_row(cls, row: Mapping[str, Any]) -> Self | None:
        given = row.get(ROW_KEY)
        if isinstance(given, dict) and isinstance(limit := given.get(_LIMIT), float) and limit.is_integer():
            given = given | {_LIMIT: int(limit)}  # A table makes a float of a whole number beside a null.
        return None if given is None else cls._checked(given, ROW_KEY)

    @classmethod
    def in_segment(cls, text: str | None) -> Self | None:
        if text is None or text == UNTRAINED:
            return None
        try:
            given = strict_json.loads(base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True))
        except ValueError:
            raise InputError(f"After /ng-sampling/ must come null or JSON in base64url, not {text!r:.60}.") from None
        return cls._checked(given, "/ng-sampling/")

    @property
    def values(self) -> JsonObject:
        return self.model_dump(exclude_none=True)

    @property
    def segment(self) -> str:
        return "/ng-sampling/" + base64.urlsafe_b64encode(strict_json.dumps(self.values)).decode().rstrip("=")

    def applied_to(self, params: JsonObject) -> JsonObject:
        """They stand above every other setting. Only a lower limit stays: a harness may have little room left."""
        applied = params | self.values
        if params.get(_LIMIT):
            applied[_LIMIT] = min(params[_LIMIT], applied[_LIMIT])
        return applied

    @classmethod
    def _checked(cls, given: object, where: str) -> Self:
        try:
            return parsed(cls, given)
        except InputError as error:
            raise InputError(f"{where}: {error} It may set {', '.join(cls.model_fields)}.") from None
