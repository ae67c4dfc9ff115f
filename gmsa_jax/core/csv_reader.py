"""CSV and TSV files as spreadsheets save them: any delimiter, title lines, blank rows and repeated headers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.readers import read_text

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100


def normalize_key(name: str) -> str:
    """Return the form in which column names and keys are compared: without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def read_csv_rows(path: Path, expected_columns: Collection[str]) -> list[tuple[str, dict[str, str]]]:
    """Return the origin ("FILE, line N") and the cells of each non-blank row, keyed by normalized column name.

    Args:
        path: The file.
        expected_columns: Normalized names. The first line and delimiter that yield one of them define the header.
            Unlike a statistical sniffer, this cannot mistake the commas of a one-column file for delimiters.
    """
    lines = io.StringIO(read_text(path)).readlines()
    header_index, header, delimiter = _find_header(path, lines, expected_columns)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise GmsaError(f"{path} has two columns named {repeated[0]!r}.")
    column_count = max(number for number, name in enumerate(header, 1) if name)
    # A one-column file has no delimiter, so a comma is part of the text.
    separator = delimiter if len(header) > 1 else "\x1f"
    reader = csv.reader(lines[header_index + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], header_index + 2
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and list(map(normalize_key, cells)) != header:
                if len(cells) < column_count or any(map(str.strip, cells[len(header) :])):
                    raise GmsaError(
                        f"{path}, line {line} has {len(cells)} cells, but the header has {column_count}. "
                        f"Give every row all its cells, and put quotes around text that contains {delimiter!r}."
                    )
                rows.append((f"{path}, line {line}", dict(zip(header, cells, strict=False))))
            line = header_index + 2 + reader.line_num
    except csv.Error as error:
        raise GmsaError(f"{path}, line {line}: not valid CSV ({error}). Check its quotes.") from None
    return rows


def _find_header(path: Path, lines: list[str], expected_columns: Collection[str]) -> tuple[int, list[str], str]:
    for index, line in enumerate(lines[: _MAX_TITLE_LINES + 1]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            if set(header := list(map(normalize_key, cells))) & set(expected_columns):
                return index, header, delimiter
    raise GmsaError(f"{path} has no header row with a column named {' or '.join(map(repr, expected_columns))}.")
