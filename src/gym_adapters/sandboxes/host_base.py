"""What a sandbox sees of the host. With no image, that is the system folders and this Python, all read-only."""

import os
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gym_adapters.sandboxes import folders, scratch

HOME = "/home/sandbox"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives")
_OF_A_PYTHON = ("bin", "lib", "lib64", "include", "pyvenv.cfg")  # Its prefix may be a project's folder, or a home.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_ETC = {
    "passwd": f"root:x:0:0:root:{HOME}:/bin/bash\n",
    "group": "root:x:0:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
_making = threading.Lock()


class Mounts(NamedTuple):
    skeleton: Path
    """A lower layer with every mount point. A command can neither remove nor move those, so none leads elsewhere."""
    arguments: list[str]
    made: dict[bytes, tuple[int, ...] | None]
    """The stamp of all that is in the skeleton."""

    def is_intact(self) -> bool:
        return all(_stamp_of(path) == stamp for path, stamp in self.made.items())


_mounts: dict[tuple[object, ...], Mounts] = {}
_devices: dict[Path, list[Path]] = {}


def python_in(prefix: str | Path) -> list[Path]:
    return [Path(prefix, name) for name in _OF_A_PYTHON if Path(prefix, name).exists()]


def python_path() -> str:
    return str(Path(sys.prefix, "bin"))


def search_path(*, with_host: bool) -> str:
    return f"{python_path()}:{_SYSTEM_PATH}" if with_host else _SYSTEM_PATH


def is_read_only(path: str) -> bool:
    return _is_in_any(Path(path, "file"), _host_folders())


def mounts_for(*, with_host: bool, workdir: str, programs: tuple[Path, ...] = ()) -> Mounts:
    """A skeleton lasts as long as the process, so a cleaner of old files may have been there. It is then made anew."""
    with _making:
        key = with_host, workdir, programs, scratch.own_folder()
        own_key = os.getpid(), *key  # A fork and its parent would take each other's mending for harm.
        mounts = _mounts.get(own_key)
        if mounts is None or not mounts.is_intact():
            if mounts:
                folders.remove_tree(mounts.skeleton)
            mounts = _mounts[own_key] = _made_in(mounts.skeleton if mounts else scratch.new_folder(), *key)
        return mounts


def _made_in(skeleton: Path, with_host: bool, workdir: str, programs: tuple[Path, ...], own_folder: Path) -> Mounts:
    for name in ("/proc", "/dev", "/tmp", HOME, workdir):
        _folder_in(skeleton, Path(name))
    (skeleton / "tmp").chmod(0o1777)
    if with_host:
        _fill_etc(skeleton)
    shown = []
    for path in sorted({*_host_folders(), *programs} if with_host else set(programs)):
        if path.is_symlink():  # In the skeleton it costs a command nothing, and a program still finds its own folder.
            with suppress(FileExistsError):
                (_folder_in(skeleton, path.parent) / path.name).symlink_to(path.resolve())
        elif path.exists():
            shown.append(path)
    # A project in /usr/src or the like is not part of the system.
    private = {Path.cwd(), Path.home().resolve(), own_folder.parent, Path("/usr/src")}
    hidden = [each for each in private if each.is_dir() and _is_in_any(each, shown)]
    hidden = [each for each in hidden if not _is_in_any(each, hidden)]
    arguments: list[str] = []
    bound: list[Path] = []
    for path in sorted({*shown, *hidden}):
        if path in hidden:
            arguments += ["--tmpfs", str(path)]
        elif _is_in_any(path, hidden) or not _is_in_any(path, bound):
            arguments += ["--ro-bind", str(path), str(path)]
            bound.append(path)
            if path.is_dir():
                _folder_in(skeleton, path)
            else:
                (_folder_in(skeleton, path.parent) / path.name).touch()
    for path in hidden:
        arguments += ["--remount-ro", str(path)]
    root = os.fsencode(skeleton)
    made = [root + b"/" + path for path, _ in folders.walk(root, unlock=False)]
    return Mounts(skeleton, arguments, {path: _stamp_of(path) for path in made})


def _stamp_of(path: bytes) -> tuple[int, ...] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_mode, status.st_size, status.st_ctime_ns


def own_devices() -> list[str]:
    """bwrap mounts the host's own /dev/null and its like. Root owns those, so a command could change their modes."""
    with _making:
        own_folder = scratch.own_folder()
        if own_folder not in _devices or not all(map(os.path.exists, _devices[own_folder])):
            _devices[own_folder] = _new_devices(own_folder)
        return [word for node in _devices[own_folder] for word in ("--dev-bind", str(node), f"/dev/{node.name}")]


def _new_devices(own_folder: Path) -> list[Path]:
    if os.statvfs(own_folder).f_flag & os.ST_NODEV:
        return []
    folder, nodes = scratch.new_folder(), []
    for name in _DEVICES:
        with suppress(OSError):
            if (status := Path("/dev", name).stat()).st_uid == os.getuid():
                os.mknod(folder / name, status.st_mode, status.st_rdev)
                nodes.append(folder / name)
    return nodes


def _fill_etc(skeleton: Path) -> None:
    etc = _folder_in(skeleton, Path("/etc"))
    for name, text in _ETC.items():
        (etc / name).write_text(text)
    if Path("/etc/ld.so.cache").exists():
        shutil.copy("/etc/ld.so.cache", etc)


def _host_folders() -> list[Path]:
    pythons = {
        sys.prefix,
        sys.base_prefix,
        os.path.realpath(sys.base_prefix),
        str(Path(sys.executable).resolve().parents[1]),
    }
    return [*map(Path, _SYSTEM), *(each for prefix in pythons for each in python_in(prefix))]


def _folder_in(skeleton: Path, path: Path) -> Path:
    folder = skeleton / path.relative_to("/")
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    return folder


def _is_in_any(path: Path, parents: Iterable[Path]) -> bool:
    return not set(path.parents).isdisjoint(parents)
