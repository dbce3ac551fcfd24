"""A server's own Python: this one if it has all that the server needs, and otherwise a cached one built by uv."""

import fcntl
import logging
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gym_adapters.storage.files import reporting
from gym_adapters.workspace.roots import read_text
from gym_core.errors import InputError, SetupError
from gym_core.identity import digest
from gym_core.manifest.terms import SERVER_TYPES

_log = logging.getLogger(__name__)

_BUILD_SECONDS = 3600
_OVERRIDES = "overrides.txt"
_NEMO_PYTHON = ">=3.13.14"
_OURS_OR_NEMO = re.compile(r"(?:-e\s+)?(gym[-_]core|nemo[-_]gym)(?![\w-])(\[[^]]*\])?(.*)", re.IGNORECASE)


def server_folder(entrypoint: Path) -> Path:
    """Where the server's requirements are, even if its entrypoint lies deeper."""
    return next((each for each in entrypoint.parents if each.parent.name in SERVER_TYPES), entrypoint.parent)


def needs_no_build(folder: Path) -> bool:
    return all(map(_is_installed, _requirements(folder)))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gym-core").absolute()


def python_for(folder: Path) -> Path:
    """`folder` is a server's, with its `requirements.txt` or `pyproject.toml`."""
    requirements = _requirements(folder)
    if all(map(_is_installed, requirements)):
        return Path(sys.executable)
    is_nemo = any(re.match(r"(-e\s+)?nemo-gym\b", line) for line in requirements)
    if is_nemo and (built_by_nemo := folder / ".venv/bin/python").exists():
        return built_by_nemo
    overrides = ["--override", _OVERRIDES] if (folder / _OVERRIDES).is_file() else []
    named = _files_named(folder, requirements + overrides)
    cache = cache_folder() / "environments"
    target = cache / digest(requirements, named, *([] if is_nemo else [sys.executable, sys.version]))
    with reporting(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Its holder builds for an hour at most.
            if not ((target / "ready").exists() and (target / "bin/python").exists()):
                _log.warning("Building the dependencies of %s, once, in %s.", folder, target)
                _build(folder, target, requirements, overrides, is_nemo)
    return target / "bin/python"


def package_versions(folder: Path) -> dict[str, str]:
    """Of the packages that a server lists, as its own Python finds them."""
    python = python_for(folder)
    own = [] if python == Path(sys.executable) else list(map(str, python.parents[1].glob("lib/python*/site-packages")))
    names = (named[1] for line in _requirements(folder) if (named := re.match(r"(?:-e\s+)?(\w[\w.-]*)", line)))
    found = {name: next(iter(metadata.distributions(name=name, path=own + sys.path)), None) for name in names}
    return {canonicalize_name(name): each.version for name, each in found.items() if each}


def _build(folder: Path, target: Path, requirements: list[str], options: list[str], is_nemo: bool) -> None:
    shutil.rmtree(target, ignore_errors=True)
    base = os.environ.get("UV_PYTHON", _NEMO_PYTHON) if is_nemo else sys.executable
    needs = f"{folder} needs Python {_NEMO_PYTHON}. Install one, and name it in $UV_PYTHON."
    _uv(folder, needs, "venv", "--python", base, target)
    failure = f"The dependencies of {folder} cannot be installed. Check its list, and the network."
    if is_nemo:
        failure += f" NeMo Gym also needs $UV_PYTHON, if set, to be {_NEMO_PYTHON}."
    installing: tuple[str | Path, ...] = ("pip", "install", "--python", target / "bin/python", *options, "-r", "-")
    _uv(folder, failure, *installing, given="\n".join(requirements))
    if not is_nemo:  # gym-core is in no index, so it comes from here, behind the server's own packages.
        [packages] = target.glob("lib/python*/site-packages")
        lines = [f"import site; site.addsitedir({each!r})" for each in site.getsitepackages()]
        (packages / "zz_gym_core.pth").write_text("\n".join([str(Path(__file__).parents[2]), *lines, ""]))
    (target / "ready").touch()


def _uv(folder: Path, failure: str, *arguments: str | Path, given: str = "") -> None:
    uv = [sys.executable, "-m", "uv"] if util.find_spec("uv") else [shutil.which("uv") or ""]
    if not uv[0]:
        raise SetupError(
            f"{folder} needs packages that are not installed. Install uv (pip install uv), or those packages."
        )
    try:
        done = subprocess.run(
            [*uv, *arguments], cwd=folder, input=given, capture_output=True, text=True, timeout=_BUILD_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"Installing the dependencies of {folder} took over an hour. Check the network.") from None
    if done.returncode:
        raise SetupError(f"{failure} uv said:\n{done.stderr[-2000:].strip()}")


def _requirements(folder: Path) -> list[str]:
    listed, project = folder / "requirements.txt", folder / "pyproject.toml"
    if listed.exists() and project.exists():
        raise InputError(f"{folder} has both requirements.txt and pyproject.toml. Keep one.")
    lines = read_text(listed).splitlines() if listed.exists() else []
    if project.exists():
        try:
            lines = list(map(str, tomllib.loads(read_text(project)).get("project", {}).get("dependencies", [])))
        except (tomllib.TOMLDecodeError, AttributeError, TypeError) as error:
            raise InputError(f"{project} cannot be read: {error}. Mend it.") from None
    bare = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
    return list(filter(None, (_portable(folder, line) for line in bare)))


def _portable(folder: Path, line: str) -> str:
    """gym-core is here already. NeMo Gym's servers name its checkout, which an unpacked wheel is not."""
    if not (named := _OURS_OR_NEMO.fullmatch(line)):
        return line
    package, bracketed, rest = named.groups("")
    if canonicalize_name(package) == "gym-core":
        return ""
    extras = [each for each in re.findall(r"[\w-]+", bracketed) if each != "dev"]
    name = f"nemo-gym[{','.join(extras)}]" if extras else "nemo-gym"
    if rest.strip() and ("@" not in rest or "://" in rest):  # A version or a URL.
        return f"{name}{rest}"
    checkout = (folder / (rest.partition("@")[2].strip() or "../..")).resolve()
    if (checkout / "pyproject.toml").exists() and (checkout / "nemo_gym").is_dir():
        return f"-e {name} @ {checkout}"
    wheel = next(checkout.glob("nemo_gym-*.dist-info"), None)
    return f"{name}=={wheel.stem.partition('-')[2]}" if wheel else name


def _files_named(folder: Path, requirements: list[str]) -> list[object]:
    """A list that names local files means something else in another folder, or after they change."""
    paths = [folder / word for line in requirements for word in line.split() if "/" in word or "." in word]
    return [(str(path), path.is_file() and path.stat().st_mtime_ns) for path in paths if os.path.exists(path)]


def _is_installed(line: str, extra: str = "") -> bool:
    try:
        wanted = Requirement(line)
        if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
            return True
        installed = metadata.distribution(wanted.name)
    except (InvalidRequirement, metadata.PackageNotFoundError):
        return False
    further = [(each, name) for each in installed.requires or () for name in wanted.extras if not extra]
    fits = not wanted.url and wanted.specifier.contains(installed.version, prereleases=True)
    return fits and all(_is_installed(*each) for each in further)
