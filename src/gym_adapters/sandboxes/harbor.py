"""A folder of tasks in Harbor's format, as one `Sandbox` and its rows."""

import hashlib
import math
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from gym_adapters.environments.resources import with_settings
from gym_adapters.sandboxes import host_base
from gym_adapters.sandboxes.sandbox import Sandbox
from gym_core import FailureKind, InputError, Response
from gym_core.parts import Parts
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.task import PARAMS
from gym_core.sandbox import harbor
from gym_core.sandbox.harbor import Dockerfile, TaskConfig
from gym_core.strict_json import JsonObject

IMAGES_VARIABLE = "GYM_IMAGES"

_MOST_LISTED = 10
_OUTPUT_KEPT = 2000


class HarborTask(NamedTuple):
    folder: Path
    config: TaskConfig
    image: Path | None
    dockerfile: Dockerfile

    @classmethod
    def read(cls, folder: Path, images: str | None) -> Self:
        """An `InputError` says why it cannot run."""
        for needed in ("instruction.md", "task.toml", "tests/test.sh"):
            if not (folder / needed).is_file():
                raise InputError(f"it has no {needed}")
        config = TaskConfig.parse(_text_of(folder / "task.toml"))
        if any((folder / "environment").glob("docker-compose.y*ml")):
            raise InputError("it needs Docker Compose's services, which a sandbox does not have")
        has_dockerfile = (folder / "environment/Dockerfile").is_file()
        text = _text_of(folder / "environment/Dockerfile") if has_dockerfile else ""
        dockerfile = Dockerfile.parse(text, host_base.search_path(with_host=False))
        built = config.environment.docker_image or (folder.name if dockerfile.needs_building else None)
        name = built or dockerfile.base
        image = _image_named(name, images, dockerfile.needs_building) if name else None
        if image is None:  # Its $PATH then has this Python.
            dockerfile = Dockerfile.parse(text, host_base.search_path(with_host=True))
        if not has_dockerfile and (folder / "environment").is_dir():
            dockerfile.copies = [(".", ".")]
        elif image and built:
            dockerfile.copies = []  # The image has them.
        for pattern, _ in dockerfile.copies:
            if not _matches_of(pattern, folder):
                raise InputError(f"its Dockerfile copies {pattern}, which is not in its environment folder")
        task = cls(folder, config, image, dockerfile)
        if image is None and host_base.is_read_only(task.workdir):
            raise InputError(f"its working folder {task.workdir} is read-only without an image. Unpack a real one")
        if task.may_download and not task.has_solution:
            raise InputError("its tests seem to download something, and it has no solution to show that they work here")
        return task

    @property
    def workdir(self) -> str:
        return self.config.environment.workdir or self.dockerfile.workdir or "/app"

    @property
    def may_download(self) -> bool:
        return harbor.may_download(_text_of(self.folder / "tests/test.sh"))

    @property
    def has_solution(self) -> bool:
        return (self.folder / "solution/solve.sh").is_file()

    def row(self) -> JsonObject:
        """With a digest of its files, so that a run notices a task that has changed."""
        prompt = harbor.prompt_in(_text_of(self.folder / "instruction.md"))
        if not prompt:
            raise InputError("its instruction.md is empty")
        content = hashlib.sha256()
        for file in sorted(each for each in self.folder.rglob("*") if each.is_file()):
            content.update(os.fsencode(file.relative_to(self.folder)) + hashlib.sha256(file.read_bytes()).digest())
        return {PARAMS: {"input": prompt}, "task_name": self.folder.name, "task_digest": content.hexdigest()[:16]}


class _Row(BaseModel):
    task_name: str


class HarborTasks(Sandbox):
    """`harbor_tasks` gives it the folder of each task."""

    task: _Row
    transient = ("harbor", "image", "workdir", "env", "memory_mib", "disk_mib")

    @cached_property
    def harbor(self) -> HarborTask:
        return HarborTask.read(Path(self.settings["tasks"][self.task.task_name]), self.settings["images"])

    async def seed(self) -> None:
        self._take_settings()
        for pattern, path in self.harbor.dockerfile.copies:
            for source in _matches_of(pattern, self.harbor.folder):
                is_into_a_folder = source.is_file() and (path.endswith("/") or path == self.workdir)
                await self.upload(source, f"{path}/{source.name}" if is_into_a_folder else path)

    async def verify(self, response: Response | None) -> JsonObject:
        """Tests that give no reward, or that may lack a network, count only if they work on the task's solution."""
        verdict, output = await self.run_tests()
        may_lack_a_network = self.harbor.may_download
        if verdict is None or (verdict["reward"] <= 0 and may_lack_a_network):
            await self._check_that_the_tests_work(may_lack_a_network)
        return (verdict or {"reward": 0.0}) | {"test_output": output}

    async def solve(self) -> None:
        await self.upload(self.harbor.folder / "solution", "/solution")
        config = self.harbor.config
        await self.run(_script("/solution/solve.sh"), timeout=config.agent.timeout_sec, env=config.solution.env)

    async def run_tests(self) -> tuple[JsonObject | None, str]:
        """Their verdict, if they gave one, and the end of their output."""
        verifier = self.harbor.config.verifier
        # Nothing that the agent has left there may pass for a test or a reward.
        cleared = await self.run("rm -rf /tests /logs/verifier && mkdir -p /logs/verifier")
        await self.upload(self.harbor.folder / "tests", "/tests")
        if cleared.code:
            return None, cleared.output[-_OUTPUT_KEPT:]
        done = await self.run(_script("/tests/test.sh"), timeout=verifier.timeout_sec, env=verifier.env)
        if done.limit:
            return None, f"{done.output[-_OUTPUT_KEPT:]}\nThe tests ran into the limit on {done.limit}."
        texts = [await self.read(f"/logs/verifier/{name}") for name in ("reward.json", "reward.txt")]
        return harbor.verdict_in(*texts), done.output[-_OUTPUT_KEPT:]

    @asynccontextmanager
    async def afresh(self) -> AsyncIterator[Self]:
        """The same task, just seeded."""
        other = type(self)()
        other.task, other.__gym_step__ = self.task, self.__gym_step__
        try:
            await other.seed()
            yield other
        finally:
            await other.__gym_close__()

    async def _check_that_the_tests_work(self, may_lack_a_network: bool) -> None:
        async with self.afresh() as other:
            if self.harbor.has_solution:
                await other.solve()
            verdict, output = await other.run_tests()
        if verdict is None:
            fault = "write no reward to /logs/verifier within their limits"
        elif verdict["reward"] <= 0 and may_lack_a_network:
            fault = "seem to download something, and a sandbox has no network. Put what they need in the image"
        else:
            return
        message = f"The tests of {self.task.task_name} {fault}. Their output ends: {output[-500:]}"
        raise StepFailed(FailureKind.ENVIRONMENT_ERROR, message, terminal=True)

    async def __gym_restore_parts__(self, parts: Parts) -> None:
        self._take_settings()
        await super().__gym_restore_parts__(parts)

    def _take_settings(self) -> None:
        environment, dockerfile = self.harbor.config.environment, self.harbor.dockerfile
        self.image = self.harbor.image
        self.workdir = self.harbor.workdir
        self.env = dockerfile.env | environment.env
        self.memory_mib = math.ceil(environment.memory_mb or self.memory_mib)
        self.disk_mib = math.ceil(environment.storage_mb or self.disk_mib)


def harbor_tasks(
    folder: str | os.PathLike[str], *, images: str | os.PathLike[str] | None = None
) -> tuple[type[HarborTasks], list[JsonObject]]:
    """The environment and the rows of one task's folder, or of a folder of them. `images` holds unpacked images."""
    images = os.fspath(images or os.environ.get(IMAGES_VARIABLE, "")) or None
    if not (found := _task_folders(Path(folder))):
        raise InputError(
            f"{folder} holds no task. A task is a folder with instruction.md, task.toml and tests/test.sh."
        )
    rows, faults = [], []
    for each in found:
        try:
            rows.append(HarborTask.read(each, images).row())
        except (InputError, OSError) as error:
            faults.append(f"\n  {each.name}: {error}")
    if faults:
        listed = "".join(faults[:_MOST_LISTED])
        raise InputError(f"{len(faults)} of the {len(found)} tasks cannot run. Mend them, or move them away:{listed}")
    folders = {each.name: str(each.absolute()) for each in found}
    settings = {"tasks": folders, "images": images and str(Path(images).absolute())}
    environment: Any = with_settings(HarborTasks, settings)
    return environment, rows


def _task_folders(folder: Path) -> list[Path]:
    def is_task(path: Path) -> bool:
        return (path / "task.toml").exists() or (path / "instruction.md").exists()

    if not folder.is_dir():
        return []
    return [folder.resolve()] if is_task(folder) else sorted(filter(is_task, folder.iterdir()))


def _image_named(name: str, images: str | None, needs_building: str | None) -> Path | None:
    """A link to `/` stands for the host's system folders."""
    folder = Path(images or "DIR", harbor.folder_name_of(name))
    if images and folder.is_dir():
        return None if folder.resolve() == Path("/") else folder
    what = f"an image built from its Dockerfile, which has {needs_building}" if needs_building else f"the image {name}"
    remedy = "" if images else f", and give --images DIR or ${IMAGES_VARIABLE}"
    raise InputError(f"it needs {what}. Unpack that to {folder}{remedy}")


def _matches_of(pattern: str, task: Path) -> list[Path]:
    context = task / "environment"
    pattern = os.path.normpath("/" + pattern).lstrip("/")  # As for Docker, nothing is above the context.
    found = sorted(context.glob(pattern)) if pattern else [context]
    return [each for each in found if each.resolve().is_relative_to(context.resolve())]


def _script(path: str) -> str:
    """Saved on Windows, its lines would end in a character that bash takes for part of a word."""
    return f"sed -i -e '1s/^\\xef\\xbb\\xbf//' -e 's/\\r$//' {path}; chmod +x {path}; {path}"


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"its {path.name} is not UTF-8. Save it as that") from None
