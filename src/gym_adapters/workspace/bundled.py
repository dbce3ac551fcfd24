"""The environments and benchmarks that ship with gym-core, by name."""

from pathlib import Path
from typing import Literal

from attrs import frozen

from gym_adapters.workspace.code import load_module
from gym_core import InputError
from gym_core.errors import did_you_mean

ROOT = Path(__file__).parent.parent / "bundled"

Kind = Literal["environment", "benchmark"]


@frozen
class Workload:
    kind: Kind
    name: str

    def __attrs_post_init__(self) -> None:
        known = names(self.kind)
        if self.name not in known:
            other: Kind = "benchmark" if self.kind == "environment" else "environment"
            hint = f" Use --{other} {self.name}." if self.name in names(other) else did_you_mean(self.name, known)
            raise InputError(f"There is no {self.kind} named {self.name!r}. There are: {', '.join(known)}.{hint}")

    @property
    def resources(self) -> str:
        """`FILE.py:Class` of its environment."""
        return f"{ROOT / 'resources_servers' / self.name / 'app.py'}:{self.name.title().replace('_', '')}"

    @property
    def rows(self) -> Path:
        """A benchmark's data is not shipped. It is prepared under the working directory."""
        if self.kind == "benchmark":
            return Path("benchmarks", self.name, "data", "test.jsonl")
        return ROOT / "environments" / self.name / "data" / "example.jsonl"

    def prepare(self, source: str | None) -> Path:
        prepared: Path = load_module(ROOT / "benchmarks" / self.name / "prepare.py").prepare(source, self.rows)
        return prepared


def names(kind: Kind) -> list[str]:
    return sorted(folder.name for folder in (ROOT / f"{kind}s").iterdir() if folder.name[0].isalpha())
