"""Writing a static catalog, and reading one from a folder or a web host."""

import posixpath
from pathlib import Path
from urllib.parse import urlsplit

from gym_adapters.limits import max_bytes
from gym_adapters.pages import read_page
from gym_adapters.storage.files import write_durably
from gym_adapters.workspace.catalog import entries_in, shadowed_in
from gym_adapters.workspace.content import with_certificates
from gym_adapters.workspace.download import download
from gym_adapters.workspace.roots import BUNDLED, Workspace, read_bytes, real
from gym_core.errors import GymError, InputError
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import compose
from gym_core.manifest.faults import Place
from gym_core.manifest.index import JSON_FILE, PAGE_FILE, Index, Listing
from gym_core.manifest.index_page import index_page


def index_of(workspace: Workspace) -> Index:
    def listing_of(entry: CatalogEntry) -> Listing:
        is_bundled = Path(entry.manifest_path or entry.config_path or "").is_relative_to(real(BUNDLED))
        return Listing.of(entry, is_bundled=is_bundled, datasets_to_prepare=_datasets_to_prepare(workspace, entry))

    entries = with_certificates(workspace, entries_in(workspace))
    return Index.of(list(map(listing_of, entries)), list(map(listing_of, shadowed_in(workspace))))


def _datasets_to_prepare(workspace: Workspace, entry: CatalogEntry) -> list[str]:
    """None for a config that cannot be read. The commands on the page then say what is wrong with it."""
    if entry.config_path is None:
        return []
    path = Path(entry.config_path)
    try:
        config = workspace.around(path).resolve_for_a_run(path, ())
        owner = compose(config, entry.manifest.dataset_owner if entry.manifest else None, Place(str(path))).owner
    except GymError:
        return []
    return [dataset.name for dataset in owner.datasets if dataset.prepare_script]


def write_index(index: Index, folder: Path, title: str) -> None:
    if (folder / JSON_FILE).exists() or (folder / PAGE_FILE).exists():
        try:
            read_index(str(folder))
        except InputError:
            message = f"{folder} has an index page that gym-core did not write. Choose another folder."
            raise InputError(message) from None
    write_durably(folder / JSON_FILE, [index.to_bytes()])
    write_durably(folder / PAGE_FILE, index_page(index, read_page("catalog"), title))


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
