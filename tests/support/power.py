"""What a power cut could leave of a folder, at each write, sync and rename under it."""

import os
import random
import threading
from pathlib import Path

_CALLS = ("fsync", "replace", "rename", "unlink", "mkdir", "rmdir")


class PowerCuts:
    """A file's bytes last once it is synced, and a folder's names once that is. Any of the rest may last too.

    `images` maps each folder that a cut could leave to what `acknowledged` was at the last such cut. Files with
    `ignored` in their name are SQLite's, which syncs by itself.
    """

    def __init__(self, root, monkeypatch, ignored="_journal.sqlite"):
        self.images, self.acknowledged, self.calls, self.fail_at = {}, None, 0, None
        self._root, self._ignored, self._rng, self._lock = root, ignored, random.Random(0), threading.RLock()
        self._pinned = {}  # By inode, a descriptor that keeps it from being used again.
        self._names, self._bytes = self._scan()
        self._patches = monkeypatch.context()

    def __enter__(self):
        patch = self._patches.__enter__()
        for name in _CALLS:
            patch.setattr(os, name, self._watched(name, getattr(os, name)))
        return self

    def __exit__(self, *error):
        self._patches.__exit__(*error)
        self.cut()
        for descriptor in self._pinned.values():
            os.close(descriptor)

    def cut(self):
        with self._lock:
            names, contents = self._scan()
            choices = [lambda: False, lambda: True, *[lambda: self._rng.random() < 0.5] * 2]
            for keeps_name in choices:
                for kept in (lambda new: b"", lambda new: new[: len(new) // 2], lambda new: new):
                    image = self._image(self._root.stat().st_ino, Path(), names, contents, keeps_name, kept)
                    self.images[frozenset(image)] = self.acknowledged

    def _image(self, folder, path, names, contents, keeps_name, kept):
        synced, seen = self._names.get(folder, {}), names.get(folder, {})
        for name in sorted({*synced, *seen}):
            inode, is_folder = (seen if keeps_name() else synced).get(name, (None, False))
            if is_folder:
                yield from self._image(inode, path / name, names, contents, keeps_name, kept)
            elif inode:
                old, now = self._bytes.get(inode, b""), contents.get(inode, self._bytes.get(inode, b""))
                yield path / name, old + kept(now[len(old) :]) if now.startswith(old) else kept(now)

    def _watched(self, name, real):
        def call(target, *args, **options):
            path = Path(f"/proc/self/fd/{target}").readlink() if isinstance(target, int) else Path(target)
            if not path.is_relative_to(self._root) or self._ignored in path.name:
                return real(target, *args, **options)
            with self._lock:
                self.cut()
                self.calls += 1
                if self.fail_at and self.calls == self.fail_at[0]:
                    raise OSError(self.fail_at[1], os.strerror(self.fail_at[1]))
                real(target, *args, **options)
                if name == "fsync":
                    inode, (names, contents) = os.fstat(target).st_ino, self._scan()
                    (self._names if inode in names else self._bytes)[inode] = (names | contents)[inode]
            return None

        return call

    def _scan(self):
        names, contents = {}, {}
        for folder, _, _ in os.walk(self._root):
            listed = names[Path(folder).stat().st_ino] = {}
            for path in (each for each in Path(folder).iterdir() if self._ignored not in each.name):
                listed[path.name] = inode, is_folder = path.stat().st_ino, path.is_dir()
                if inode not in self._pinned:
                    self._pinned[inode] = os.open(path, os.O_RDONLY)
                if not is_folder:
                    contents[inode] = path.read_bytes()
        return names, contents


def lay_out(image, folder):
    folder.mkdir()
    for path, content in image:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder
