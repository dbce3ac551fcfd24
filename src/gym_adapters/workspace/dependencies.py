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
from gym_adapters.workspace.roots import EXTRA_ROOTS, read_text
from gym_core.errors import InputError, SetupError
from gym_core.identity import digest
from gym_core.keys import is_key_variable
from gym_core.manifest.terms import SERVER_TYPES

_log = logging.getLogger(__name__)

_BUILD_SECONDS = 3600
_OVERRIDES = "overrides.txt"
_NEMO_PYTHON = ">=3.13.14"
_COME_WITH_NEMO = {"nemo-gym", "datasets", "huggingface-hub", "numpy", "pandas", "requests", "tqdm"}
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
    return _existing_python(folder, requirements) or _built_python(folder, requirements)


def is_built(folder: Path) -> bool:
    """Whether `python_for` would install nothing."""
    requirements = _requirements(folder)
    return bool(_existing_python(folder, requirements)) or _is_ready(_cached_at(folder, requirements))


def python_for_a_script(root: Path, lines: list[str], server: Path, imported: set[str], *, is_nemo: bool) -> Path:
    """One with NeMo Gym if need be, the requirements in `lines`, and those of its `server` that the script imports."""
    of_server = _requirements(server)
    wanted = set(map(canonicalize_name, imported)) - _COME_WITH_NEMO
    shared = [line for line in of_server if wanted.intersection(map(canonicalize_name, _names_in([line])))]
    imports_its_server = server.parent.name in imported or any(
        (server / name / "__init__.py").exists() for name in imported
    )
    if is_nemo and (shared or imports_its_server) and not lines:
        return python_for(server)
    requirements = lines
    if is_nemo:  # The version that its server has.
        nemo = [line for line in of_server if _needs_nemo([line])] or [_portable(root, "nemo-gym @ .")]
        requirements = [*nemo, *shared, *lines]
    if all(map(_is_installed, requirements)):
        return Path(sys.executable)
    if is_nemo and not lines and any(root.glob(".venv/lib/python*/site-packages/nemo_gym-*.dist-info")):
        return root / ".venv/bin/python"
    return _built_python(root, requirements)


def foreign_environment(root: Path, python: Path, *import_from: Path) -> dict[str, str]:
    """As NeMo Gym's own launcher would set it, and without our keys."""

    def before(name: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, dict.fromkeys(paths)), os.environ.get(name)]))

    return {
        **{key: value for key, value in os.environ.items() if key != "GYM_CONTROL_TOKEN" and not is_key_variable(key)},
        EXTRA_ROOTS: str(root),
        "PYTHONPATH": before("PYTHONPATH", *import_from, root),
        "PATH": before("PATH", python.parent),
        "VIRTUAL_ENV": str(python.parents[1]),
        "RAY_ENABLE_AUTO_CONNECT": "0",  # Or the first remote call would start a cluster.
    }


def package_versions(folder: Path) -> dict[str, str]:
    """Of the packages that a server lists, as its own Python finds them."""
    python = python_for(folder)
    own = [] if python == Path(sys.executable) else list(map(str, python.parents[1].glob("lib/python*/site-packages")))
    names = _names_in(_requirements(folder))
    found = {name: next(iter(metadata.distributions(name=name, path=own + sys.path)), None) for name in names}
    return {canonicalize_name(name): each.version for name, each in found.items() if each}


def _names_in(requirements: list[str]) -> list[str]:
    return [named[1] for line in requirements if (named := re.match(r"(?:-e\s+)?(\w[\w.-]*)", line))]


def _needs_nemo(requirements: list[str]) -> bool:
    return any(re.match(r"(-e\s+)?nemo-gym\b", line) for line in requirements)


def _existing_python(folder: Path, requirements: list[str]) -> Path | None:
    if all(map(_is_installed, requirements)):
        return Path(sys.executable)
    built_by_nemo = folder / ".venv/bin/python"
    return built_by_nemo if _needs_nemo(requirements) and built_by_nemo.exists() else None


def _overrides_in(folder: Path) -> list[str]:
    return ["--override", _OVERRIDES] if (folder / _OVERRIDES).is_file() else []


def _cached_at(folder: Path, requirements: list[str]) -> Path:
    named = _files_named(folder, requirements + _overrides_in(folder))
    base = [] if _needs_nemo(requirements) else [sys.executable, sys.version]
    return cache_folder() / "environments" / digest(requirements, named, *base)


def _is_ready(target: Path) -> bool:
    return (target / "ready").exists() and (target / "bin/python").exists()


def _built_python(folder: Path, requirements: list[str]) -> Path:
    target = _cached_at(folder, requirements)
    with reporting(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Its holder builds for an hour at most.
            if not _is_ready(target):
                _log.warning("Building the dependencies of %s, once, in %s.", folder, target)
                _build(folder, target, requirements)
    return target / "bin/python"


def _build(folder: Path, target: Path, requirements: list[str]) -> None:
    is_nemo, options = _needs_nemo(requirements), _overrides_in(folder)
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
    if re.fullmatch(r"-e\s+\.\./\.\./?", line) and (folder / "../../nemo_gym").is_dir():
        line = "nemo-gym"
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
