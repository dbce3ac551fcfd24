"""A manifest on disk: its text, and whether it agrees with where it lies."""

import os
from pathlib import Path

from gym_adapters.limits import max_yaml_mebibytes
from gym_adapters.workspace.roots import catalog_folder_of, read_text, real
from gym_core.manifest.documents import place_of
from gym_core.manifest.faults import Fault, raise_errors
from gym_core.manifest.model import Manifest
from gym_core.manifest.reading import Reading, read_manifest


def load_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read one `manifest.yaml`. A `ManifestError` lists all its faults. No other file is looked at."""
    reading = read_manifest(read_text(Path(path)), str(path), max_yaml_mebibytes())
    raise_errors(reading.faults)
    assert reading.manifest
    return reading.manifest


def located_manifest(path: Path, text: str | None = None) -> tuple[Reading, Path | None]:
    """The reading, with the faults of its place added, and its config if that is there."""
    reading = read_manifest(read_text(path) if text is None else text, str(path), max_yaml_mebibytes())
    faults = []
    folder = real(path.parent)
    tree = catalog_folder_of(folder)

    def refuse(field: str, message: str) -> None:
        faults.append(Fault(place_of(reading.document, [field]), message, field))

    name, kind, named = reading.value("name"), reading.value("kind"), reading.value("config_path")
    expected = folder.relative_to(tree).as_posix() if tree else folder.name
    if expected == ".":
        refuse("name", f"The manifest lies directly in {folder.name}/. Move it into a folder of its own.")
    elif name not in (None, expected):
        refuse("name", f"It is {name!r}, but its folder is {expected!r}. Rename one of them.")
    if tree and kind and f"{kind}s" != tree.name:
        refuse("kind", f"It is {kind}, but the manifest lies under {tree.name}/. Change it, or move the folder.")
    config = real(folder / named) if named else None
    if config and not config.is_relative_to(tree or folder):
        refuse("config_path", f"{named} leads out of {tree or folder}. Keep the config inside it.")
    elif config and not os.path.isfile(config):
        refuse("config_path", f"There is no file {config}. Create it, or name the config here.")
    is_usable = not any(fault.field == "config_path" for fault in faults)
    return reading._replace(faults=reading.faults + faults), config if is_usable else None
