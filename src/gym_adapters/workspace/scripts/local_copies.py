"""Answers a prepare script's downloads from local copies, so that the script itself needs no change.

Each download has a name: its URL, `REPO/CONFIG/SPLIT` for a Hugging Face dataset, or `REPO/FILE` for a file there.
A copy is given with the start or the end of such a name, or with none. A file then stands for the first download that
fits, and for no other: one file must not pass for every language of a benchmark. A folder stands for many.
"""

import importlib
import importlib.util
import inspect
import shutil
import sys
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_READERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".arrow": "arrow"}


class Copy:
    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name.strip("/"), Path(path)
        self.stands_for = ""

    def claim(self, wanted: str, source: str) -> bool:
        """`source` is the repository or the host that `wanted` is from."""
        is_named = f"{wanted}/".startswith(f"{self.name}/") or wanted.endswith(f"/{self.name}")
        whole = source if self.path.is_dir() else wanted
        if (self.name and not is_named) or self.stands_for not in ("", whole):
            return False
        self.stands_for = whole
        return True


class Copies:
    def __init__(self, given: list[list[str]]) -> None:
        self.downloads: list[str] = []
        """The names that no copy stood for."""
        self._copies = sorted((Copy(*each) for each in given), key=lambda copy: -len(copy.name))
        self._thread = threading.local()
        self._open_url = urllib.request.urlopen

    def install(self) -> None:
        self._replace(urllib.request, urlopen=self._urlopen)
        hub = {"hf_hub_download": self._hub_file, "snapshot_download": self._hub_folder}
        patches = {
            "datasets": partial(self._replace, load_dataset=self._load_dataset, get_dataset_config_names=self._configs),
            "huggingface_hub": partial(self._replace, **hub),
            "requests": lambda module: self._replace(module.Session, send=self._requests_send),
        }
        sys.meta_path.insert(0, _AfterImport(patches))

    def unused(self) -> list[str]:
        return [str(copy.path) for copy in self._copies if not copy.stands_for]

    def _replace(self, owner: Any, **handlers: Callable[..., Any]) -> None:
        for name, handler in handlers.items():
            setattr(owner, name, self._handled(getattr(owner, name), handler))

    def _handled(self, original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
        """A handler gets the arguments by name, and returns None if it has no copy."""

        @wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            # What one of these calls on its way is no download of the script's.
            if getattr(self._thread, "is_in_a_library", False):
                return original(*args, **kwargs)
            self._thread.is_in_a_library = True
            try:
                found = handler(inspect.signature(original).bind(*args, **kwargs).arguments, original)
                return original(*args, **kwargs) if found is None else found
            finally:
                self._thread.is_in_a_library = False

        return function

    def _copy_of(self, wanted: str, source: str, within: str = "") -> Path | None:
        """In a folder, a file is at the longest end of the path `within` that is there."""
        parts = [part for part in within.split("/") if part not in ("", "..")]
        for copy in self._copies:
            places = [copy.path]
            if parts and copy.path.is_dir():
                places = [copy.path.joinpath(*parts[start:]) for start in range(len(parts))]
            found = next(filter(Path.exists, places), None)
            if found and copy.claim(wanted, source):
                print(f"Reading {wanted} from {found}.", file=sys.stderr)
                return found
        self.downloads.append(wanted)
        return None

    def _file_at(self, url: str) -> Path | None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https", "hf"):
            return None
        return self._copy_of(url, parts.netloc, urllib.parse.unquote(parts.path))

    def _urlopen(self, given: dict[str, Any], original: Any) -> Any:
        if not (file := self._file_at(getattr(given["url"], "full_url", given["url"]))):
            return None
        response = self._open_url(file.as_uri())
        response.code = 200
        return response

    def _requests_send(self, given: dict[str, Any], original: Any) -> Any:
        request = given["request"]
        if request.method != "GET" or not (file := self._file_at(request.url)):
            return None
        response = sys.modules["requests"].Response()
        response.status_code, response.encoding, response.raw = 200, "utf-8", file.open("rb")
        response.url, response.request = request.url, request
        return response

    def _hub_file(self, given: dict[str, Any], original: Any) -> str | None:
        repo, name = given["repo_id"], _joined(given.get("subfolder"), given["filename"])
        file = self._copy_of(f"{repo}/{name}", repo, name)
        if file and given.get("local_dir"):
            target = Path(given["local_dir"], name)
            target.parent.mkdir(parents=True, exist_ok=True)
            return str(shutil.copyfile(file, target))
        return str(file) if file else None

    def _hub_folder(self, given: dict[str, Any], original: Any) -> str | None:
        folder = self._copy_of(given["repo_id"], given["repo_id"])
        if folder and given.get("local_dir"):
            return str(shutil.copytree(folder, given["local_dir"], dirs_exist_ok=True))
        return str(folder) if folder else None

    def _configs(self, given: dict[str, Any], original: Any) -> Any:
        folder = self._copy_of(given["path"], given["path"])
        if folder and not folder.is_dir():
            raise ValueError(f"it reads every config of {given['path']}, so give a folder that holds them all")
        return original(str(folder)) if folder else None

    def _load_dataset(self, given: dict[str, Any], original: Any) -> Any:
        repo, config, split = str(given["path"]), given.get("name"), given.get("split")
        if repo in _READERS.values() or Path(repo).exists():
            files = given.get("data_files")
            file = self._file_at(files) if isinstance(files, str) else None
            rest = {key: value for key, value in given.items() if key != "config_kwargs"} | given.get(
                "config_kwargs", {}
            )
            return original(**rest | {"data_files": str(file)}) if file else None
        split_name = str(split or "").partition("[")[0]
        if not (copy := self._copy_of(_joined(repo, config, split_name), repo)):
            return None
        options: dict[str, Any] = {key: given[key] for key in ("streaming", "features") if key in given}
        if copy.is_dir():
            parts = {key: given[key] for key in ("data_dir", "data_files") if key in given}
            return original(str(copy), config, split=split, **parts, **options)
        suffix = Path(copy.name.lower().removesuffix(".gz")).suffix
        if suffix not in _READERS:
            raise ValueError(f"{copy} stands for a dataset, so its name must end in one of {', '.join(_READERS)}")
        options |= {"sep": "\t"} if suffix == ".tsv" else {}
        loaded = original(_READERS[suffix], data_files={split_name or "train": str(copy)}, split=split, **options)
        return loaded if split else _OneSplit(repo, loaded["train"])


class _OneSplit:
    """A file has no splits, so it is whichever the script then asks for."""

    def __init__(self, repo: str, rows: Any) -> None:
        self._repo, self._rows, self._split = repo, rows, ""

    def __getitem__(self, split: str) -> Any:
        if self._split not in ("", split):
            raise self._refusal()
        self._split = split
        return self._rows

    def __getattr__(self, name: str) -> Any:
        raise self._refusal()

    def __iter__(self) -> Any:
        raise self._refusal()

    def _refusal(self) -> ValueError:
        return ValueError(f"it reads several splits of {self._repo}, so give a folder that holds them all")


class _AfterImport:
    """Patches a library once it is imported. Importing them all would take seconds."""

    def __init__(self, patches: dict[str, Any]) -> None:
        self._patches = patches
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._patches or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _joined(*parts: object) -> str:
    return "/".join(str(part) for part in parts if part)
