"""From what `--input` says to a source of rows."""

from pathlib import Path

from gym_adapters.rows import hugging_face
from gym_adapters.rows.sources import FileRows, RowSource
from gym_core.errors import InputError

_HUB = "hf:"


def choose_rows(
    given: Path | RowSource, *, config: str | None = None, split: str | None = None, prompt_field: str | None = None
) -> RowSource:
    """A path names a file or a folder, or as `hf:OWNER/NAME` a dataset on the Hugging Face Hub."""
    if isinstance(given, Path) and str(given).startswith(_HUB):
        name = str(given).removeprefix(_HUB).removeprefix("/datasets/")  # The Hub's own form is hf://datasets/.
        return hugging_face.rows_by_name(name, config, split)
    if isinstance(given, Path) and given.is_dir():
        return hugging_face.rows_in_folder(given, config, split, prompt_field)
    source = FileRows([given], prompt_field) if isinstance(given, Path) else given
    if config or split:
        raise InputError(
            f"--input-config and --input-split are for a folder or for {_HUB}OWNER/NAME, and {source.name} is neither."
        )
    return source
