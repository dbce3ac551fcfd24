"""Bodies of the control routes. Requests are strict, because a stock participant refuses unknown fields too."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from gym_core.errors import InputError, did_you_mean
from gym_core.identity import NAME, EpisodeId, check_name, checked_capture_key

CONTROL_PATH = "/ng-control/v1/checkpoint"
EXTENDED = "gym-core/"
"""Before an operation's name: the route at which its body also has an `extension`."""

_MAX_CHECKPOINT_ID_LENGTH = 128

_Model = TypeVar("_Model", bound=BaseModel)


def _name(what: str, **limit: int) -> AfterValidator:
    def checked(text: str) -> str:
        check_name(text, what, **limit)
        return text

    return AfterValidator(checked)


_SHOWN = Field(json_schema_extra={"pattern": f"^{NAME.pattern}$"})  # The validators check it, with better messages.

Name = Annotated[str, _SHOWN, _name("name")]
CheckpointId = Annotated[str, _SHOWN, _name("checkpoint id", max_length=_MAX_CHECKPOINT_ID_LENGTH)]
RolloutId = Annotated[str, _SHOWN, AfterValidator(lambda text: EpisodeId(text).rollout_id)]
CaptureKey = Annotated[str, _SHOWN, AfterValidator(checked_capture_key)]


def parsed(model: type[_Model], given: object) -> _Model:
    """`given` as `model`, or an `InputError` that names each field at fault."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:10]:
            path = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                faults.append(f"{path:.100}: unknown field.{did_you_mean(path, model.model_fields)}")
            else:
                cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
                cause = "expected a JSON object" if fault["type"] == "model_type" else cause
                faults.append(f"{path:.100}: {cause}." if path else f"{cause[:1].upper()}{cause[1:]}.")
        raise InputError(" ".join(faults)) from None


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class WireEpisodeId(Strict):
    rollout_id: RolloutId
    attempt: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @classmethod
    def of(cls, episode: EpisodeId) -> Self:
        return cls.model_construct(rollout_id=episode.rollout_id, attempt=episode.attempt)

    @property
    def episode(self) -> EpisodeId:
        return EpisodeId(self.rollout_id, self.attempt)

    @property
    def capture_key(self) -> str:
        return self.episode.capture_key


class ControlRequest(Strict):
    checkpoint_id: CheckpointId
    deadline_ts: Annotated[float, Field(allow_inf_nan=False)]
    """Unix seconds."""

    @property
    def terms(self) -> Any:
        """What a repeat of the request may not change."""
        return None


class Prepare(ControlRequest):
    restarts: list[CaptureKey] = []


class Renew(ControlRequest):
    pass


class _WithDirectory(ControlRequest):
    checkpoint_dir: Annotated[str, Field(min_length=1)]
    episode_ids: list[WireEpisodeId] | None = None

    @property
    def scope(self) -> set[str] | None:
        return None if self.episode_ids is None else {each.capture_key for each in self.episode_ids}

    @property
    def terms(self) -> Any:
        return self.checkpoint_dir, self.scope


class Commit(_WithDirectory):
    """With no scope it covers all live state."""

    stop: bool = False
    """The controller will not resume. Sessions are still kept until the server ends, in case it does."""


class Restore(_WithDirectory):
    episode_ids: list[WireEpisodeId] = Field()


class Resume(ControlRequest):
    pass


class Retire(ControlRequest):
    episode_ids: Annotated[list[WireEpisodeId], Field(min_length=1)]


class Forget(ControlRequest):
    rollout_ids: Annotated[list[RolloutId], Field(min_length=1)]


class Release(ControlRequest):
    kept: list[CheckpointId]


class Write(ControlRequest):
    """Writes what an extended commit exported. It may follow the resume."""


class Reset(ControlRequest):
    """Begins an epoch with nothing restored."""


class Extension(Strict):
    epoch: Annotated[int, Field(ge=0, lt=2**63)]
    """Rises with each restore, so that an earlier controller can be refused."""
    stragglers: list[CaptureKey] = []
    """For prepare: earlier stages have stopped waiting for these."""
    source_checkpoint_id: CheckpointId | None = None
    """For restore: the checkpoint that the files must be from."""


_STOCK = {each.__name__.lower(): each for each in (Prepare, Renew, Commit, Restore, Resume, Retire, Forget, Release)}
ROUTES = _STOCK | {EXTENDED + name: each for name, each in (_STOCK | {"write": Write, "reset": Reset}).items()}


def read_request(route: str, body: object) -> tuple[ControlRequest, Extension | None]:
    if route not in ROUTES:
        raise InputError(f"There is no control route {route!r:.60}.{did_you_mean(route, ROUTES)}")
    if not (route.startswith(EXTENDED) and isinstance(body, dict)):
        return parsed(ROUTES[route], body), None
    stock = {key: value for key, value in body.items() if key != "extension"}
    return parsed(ROUTES[route], stock), parsed(Extension, body.get("extension", {}))
