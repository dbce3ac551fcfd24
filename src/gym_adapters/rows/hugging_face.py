"""Hugging Face datasets: by name, saved by `save_to_disk`, or as a folder of data files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from gym_adapters.rows.files import KNOWN_SUFFIXES, suffix_of
from gym_adapters.rows.sources import FileRows, RowSource
from gym_core.errors import InputError, SetupError

_T = TypeVar("_T")
_MARKS_OF_A_SAVE = ("state.json", "dataset_dict.json")


class DatasetRows(RowSource):
    """Of a `datasets.Dataset`, whose files stay on disk."""

    values = "table"

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self._dataset = name, dataset

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        from gym_adapters.rows import arrow

        batches = self._dataset.with_format("arrow").iter(arrow.ROWS_AT_ONCE)
        return ((f"{self.name}, row {number}", row) for number, row in arrow.rows_in(batches, self.name))


def rows_by_name(name: str, config: str | None, split: str | None) -> RowSource:
    with _loading(name, "Check its name and --input-config, the network, and $HF_TOKEN if it is private") as datasets:
        splits = datasets.load_dataset(name, config)
    return DatasetRows(name, _chosen(name, splits, split))


def rows_in_folder(folder: Path, config: str | None, split: str | None, prompt_field: str | None) -> RowSource:
    is_saved = any((folder / mark).is_file() for mark in _MARKS_OF_A_SAVE)
    source = _saved(folder, config, split) if is_saved else _data_files(folder, config, split, prompt_field)
    source.folder = folder
    return source


def _saved(folder: Path, config: str | None, split: str | None) -> RowSource:
    if config:
        raise InputError(f"{folder} was written by save_to_disk, so it has no configs. Leave out --input-config.")
    with _loading(str(folder), "Save it again") as datasets:
        saved = datasets.load_from_disk(str(folder.resolve()))
    if split and not isinstance(saved, Mapping):
        raise InputError(f"{folder} holds a single split. Leave out --input-split.")
    return DatasetRows(str(folder), _chosen(str(folder), saved, split) if isinstance(saved, Mapping) else saved)


def _data_files(folder: Path, config: str | None, split: str | None, prompt_field: str | None) -> RowSource:
    """`datasets` says which files a split has. It would read 007 in a CSV file as 7, so it does not read them."""
    with _loading(str(folder), "Check --input-config, or give one of its files") as datasets:
        splits = datasets.load_dataset_builder(str(folder.resolve()), config).config.data_files
    paths = [Path(each) for each in _chosen(str(folder), splits, split)]
    for path in paths:
        if suffix_of(path) not in KNOWN_SUFFIXES:
            raise InputError(f"{path} is not JSON, CSV, TSV or Parquet. Load the folder, and use save_to_disk.")
    return FileRows(paths, prompt_field)


def _chosen(name: str, splits: Mapping[Any, _T], split: str | None) -> _T:
    by_name = {str(each): rows for each, rows in splits.items()}
    if split is None and len(by_name) == 1:
        [split] = by_name
    if split not in by_name:
        lack = f"no split {split!r:.60}" if split else "several splits"
        raise InputError(f"{name} has {lack}. Give --input-split as one of: {', '.join(by_name)}.")
    return by_name[split]


@contextmanager
def _loading(name: str, remedy: str) -> Iterator[Any]:
    try:
        import datasets
        from datasets import load_dataset  # noqa: F401  A user's folder named datasets can be imported too.
    except ImportError:
        raise SetupError(
            f"{name} is read as a Hugging Face dataset. Give a file, or install gym-core with its `datasets` extra "
            '(in a clone: pip install ".[datasets]").'
        ) from None
    try:
        yield datasets
    except Exception as error:  # Its errors have no common base.
        cause = str(error.__cause__ or error).strip().rstrip(".")
        raise InputError(f"Cannot load the dataset {name}: {cause}. {remedy}.") from None
