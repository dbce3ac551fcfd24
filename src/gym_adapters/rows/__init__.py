"""Reading rows as people store them. `sources` has the interface, and `files` chooses the reader of a file."""

from gym_adapters.rows.files import place_of_row, read_results, read_rows
from gym_adapters.rows.sources import GeneratedRows, RowSource, check_rows
from gym_adapters.rows.text import BadLine

__all__ = ["BadLine", "GeneratedRows", "RowSource", "check_rows", "place_of_row", "read_results", "read_rows"]
