"""Writing a static catalog, and reading one from a folder or a web host."""

import posixpath
from pathlib import Path
from urllib.parse import urlsplit

from gym_adapters.limits import max_bytes
from gym_adapters.storage.files import write_durably
from gym_adapters.workspace.download import download
from gym_adapters.workspace.roots import read_bytes
from gym_core.errors import InputError
from gym_core.manifest.index import JSON_FILE, PAGE_FILE, Index


def write_index(index: Index, folder: Path, title: str) -> None:
    if (folder / JSON_FILE).exists() or (folder / PAGE_FILE).exists():
        try:
            read_index(str(folder))
        except InputError:
            message = f"{folder} has an index page that gym-core did not write. Choose another folder."
            raise InputError(message) from None
    for name, content in index.files(title).items():
        write_durably(folder / name, [content])


def read_index(place: str) -> Index:
    """`place` is the JSON file, the page or their folder."""
    if "://" not in place:
        path = Path(_json_beside(place))
        return Index.read(read_bytes(path, max_bytes()), str(path))
    try:
        parts = urlsplit(place)
    except ValueError as error:
        raise InputError(f"{place} is no URL: {error}. Check it.") from None
    url = parts._replace(path=_json_beside(parts.path)).geturl()
    return Index.read(download(url, "Check the URL.", max_bytes()), url)


def _json_beside(path: str) -> str:
    return path if path.endswith(".json") else posixpath.join(path.removesuffix(PAGE_FILE), JSON_FILE)
