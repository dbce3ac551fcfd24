"""`gym env release`: a version's content, its owners, and a local commit. Nothing is ever pushed."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gym_adapters.storage.files import replacing, reporting
from gym_adapters.workspace.content import WorkloadFiles
from gym_adapters.workspace.roots import encoded_like, read_text
from gym_core.errors import InputError, SetupError
from gym_core.manifest.owners import owners_among, with_entry
from gym_core.manifest.provenance import ReleasedVersion
from gym_core.manifest.terms import PROVENANCE_FILE

_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS", ".gitlab/CODEOWNERS")
_GIT_SECONDS = 600


def release(files: WorkloadFiles, released: ReleasedVersion, owners: Sequence[str], *, commit: bool) -> dict[str, Any]:
    """All is checked before anything is written."""
    files.check_writable()
    is_known = files.recorded.has_released(released)
    repository = next((each for each in files.folder.parents if (each / ".git").exists()), None)
    top = repository or files.workspace.root_of(files.folder) or files.folder
    path = next(filter(Path.exists, (top / each for each in _PLACES)), top / _PLACES[0])
    text = read_text(path) if path.exists() else ""
    owners = owners or owners_among(files.manifest.authors)
    text = with_entry(text, files.folder.relative_to(top).as_posix(), owners) if owners else text
    branch = _new_branch(repository, released) if commit else None
    to_commit = _paths_to_commit(top, files) if commit else []

    if not is_known:
        files.record(releases=[*files.recorded.releases, released])
    if owners:
        with reporting(path):
            path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(encoded_like(path, text))
        to_commit.append(path)
    if branch:
        to_commit.append(files.folder / PROVENANCE_FILE)
        _commit(top, branch, f"Release {released.name} {released.version}\n\nContent: {released.digest}", to_commit)
    about = {"is_new": not is_known, "owners": list(owners), "codeowners_path": str(path) if owners else None}
    return released.model_dump() | about | {"branch": branch}


def _new_branch(repository: Path | None, released: ReleasedVersion) -> str:
    if repository is None:
        raise InputError(f"{released.name} is in no git repository. Run `git init`, or leave out --commit.")
    branch = "release/" + re.sub(r"[^\w.+-]+", "-", f"{released.name}-{released.version}")
    _git(repository, "check-ref-format", "--branch", branch)
    _git(repository, "var", "GIT_COMMITTER_IDENT")
    if _git(repository, "branch", "--list", branch):
        raise InputError(f"The branch {branch} exists already. Delete it, or leave out --commit.")
    return branch


def _paths_to_commit(top: Path, files: WorkloadFiles) -> list[Path]:
    """A clone must have the content that was released."""

    def listed(*options: str) -> set[Path]:
        return {top / name for name in _git(top, "ls-files", "-z", *options).split("\0") if name}

    visible = listed("--cached", "--others", "--exclude-standard")
    own = [each for each in files.paths if top in each.parents]
    if ignored := [each for each in own if each not in visible and each not in files.prepared.values()]:
        raise InputError(f"git ignores {ignored[0]}, so a clone would lack it. Remove it, or `git add --force` it.")
    gone = [each for each in listed("--deleted") if not set(files.folders).isdisjoint(each.parents)]
    return [*visible.intersection([*own, *(each / "README.md" for each in files.folders)]), *gone]


def _commit(top: Path, branch: str, message: str, paths: Iterable[Path]) -> None:
    """Whatever else is staged stays so."""
    listed = "\0".join(map(str, paths))
    from_input = ("--pathspec-from-file=-", "--pathspec-file-nul")
    _git(top, "switch", "--create", branch)
    try:
        _git(top, "add", *from_input, given=listed)
        _git(top, "commit", "--allow-empty", "--only", "--message", message, *from_input, given=listed)
    except SetupError:
        with suppress(SetupError):  # So that the same command can be run again.
            _git(top, "switch", "-")
            _git(top, "branch", "--delete", branch)
        raise


def _git(top: Path, *arguments: str, given: str = "") -> str:
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(command, cwd=top, input=os.fsencode(given), capture_output=True, timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"git cannot be run: {error}. Mend that, or leave out --commit.") from None
    if done.returncode:
        output = os.fsdecode(done.stderr or done.stdout).strip()
        raise SetupError(f"`git {arguments[0]}` failed. Mend that, and run again. It said:\n{output}")
    return os.fsdecode(done.stdout)
