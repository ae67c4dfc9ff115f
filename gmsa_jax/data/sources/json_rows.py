"""Random access to the rows of a JSON file. Opening indexes the row offsets; a row is parsed when it is read."""

import codecs
import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.readers import MAX_DEPTH, decode_text, parse_json
from gmsa_jax.data.sources.files import MAX_ROW_BYTES, check_row_size, read_byte_range, translate_read_errors

_BLOCK_BYTES = 2**22
# Matches up to the next bracket outside a string, or up to a quote whose string does not end in this line and block.
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\\n]++|\\.)*+")*+([\[\]{}"]|\Z)')


class JsonRows:
    """The rows of a JSON Lines file, of one JSON list, or of a sequence of indented JSON values.

    A row extends to the start of the next one, so that stray text is reported and never skipped.

    Args:
        path: The file, on a disk or in a bucket.
        is_row_element: Whether a JSON object is a part of a row. A list of such objects is one row, not a list of rows.
    """

    def __init__(self, path: Path, is_row_element: Callable[[Any], bool] = lambda value: False) -> None:
        self._path, self._is_list = path, False
        self._offsets, self._lines = array("q"), array("q")  # `_offsets` ends with the end of the last row.
        self.fingerprint = self._index_lines()
        if len(self) and not self._is_json_lines():
            self._index_document(is_row_element)
        if len(self):
            self._check_size(int(np.diff(self._offsets).argmax()))

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        """Return the origin and the parsed value of row `index`."""
        self._check_size(index)
        origin, data = self._get_origin(index), read_byte_range(self._path, *self._offsets[index : index + 2])
        text = decode_text(data, origin).rstrip()
        try:
            return origin, parse_json(text.removesuffix(",") if self._is_list else text, origin)
        except GmsaError as error:
            if not isinstance(cause := error.__context__, json.JSONDecodeError):
                raise
            line = self._lines[index] + cause.lineno - 1  # The parser counts lines from the start of the row.
            raise GmsaError(f"{self._path}, line {line}: not valid JSON ({cause.msg}).") from None

    def _get_origin(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}" + (f", entry {index + 1}" if self._is_list else "")

    def _check_size(self, index: int) -> None:
        check_row_size(self._offsets[index + 1] - self._offsets[index], self._get_origin(index))

    def _read_blocks(self) -> Iterator[tuple[int, bytes]]:
        """Yield each block with its offset, without the byte-order mark."""
        with translate_read_errors(self._path), self._path.open("rb") as file:
            if (head := file.read(len(codecs.BOM_UTF8))).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise GmsaError(f"{self._path} is UTF-16, not UTF-8 text. Save it as UTF-8.")
            file.seek(offset := len(head) if head == codecs.BOM_UTF8 else 0)
            while block := file.read(_BLOCK_BYTES):
                yield offset, block
                offset += len(block)

    def _index_lines(self) -> str:
        """Index every non-blank line as a row, and return a hash of the content without line breaks."""
        digest, line, offset = hashlib.sha256(), 1, 0
        for offset, block in self._read_blocks():
            digest.update(block.translate(None, b"\r\n"))
            for piece in block.splitlines(keepends=True):
                if not piece.isspace() and (not self._lines or self._lines[-1] != line):
                    self._offsets.append(offset)
                    self._lines.append(line)
                offset, line = offset + len(piece), line + piece.endswith(b"\n")
        self._offsets.append(offset)
        return digest.hexdigest()

    def _is_json_lines(self) -> bool:
        """Neither the first nor the last line of a multi-line document is JSON by itself, unless it is truncated."""
        first, second = self._offsets[:2]
        if len(self) == 1 or read_byte_range(self._path, first, min(second, first + 2**10)).strip() == b"[":
            return False
        return self._is_container(0) or self._is_container(len(self) - 1)

    def _is_container(self, index: int) -> bool:
        try:
            return isinstance(self[index][1], dict | list)
        except GmsaError:
            return False

    def _index_document(self, is_row_element: Callable[[Any], bool]) -> None:
        """Replace the index of lines with one of rows, which are found by counting brackets."""
        start, end, first_line, last_line = self._offsets[0], self._offsets[-1], self._lines[0], self._lines[-1]
        head = read_byte_range(self._path, start, min(end, start + MAX_ROW_BYTES)).decode(errors="replace")
        self._is_list = _starts_list_of_rows(head, is_row_element)
        self._offsets, self._lines = (array("q", [] if self._is_list else [x]) for x in (start, first_line))
        depth, has_closed = 0, False
        for offset, line, bracket in self._scan_brackets():
            if bracket in b"[{":
                if depth == self._is_list and (self._is_list or has_closed):
                    self._offsets.append(offset)
                    self._lines.append(line)
                depth += 1
            elif bracket in b"]}" and depth:
                depth, has_closed = depth - 1, True
            else:
                break  # Reading the current row reports the syntax error.
            if self._is_list and not depth:
                if read_byte_range(self._path, offset + 1, min(end, offset + MAX_ROW_BYTES)).strip():
                    raise GmsaError(f"{self._path}, line {last_line}: not valid JSON (text follows the list).")
                end = offset
                break
            if depth - self._is_list > MAX_DEPTH:
                raise GmsaError(f"{self._path}, line {line} is nested deeper than the limit of {MAX_DEPTH} levels.")
            if self._offsets and offset - self._offsets[-1] > MAX_ROW_BYTES:
                break  # Reading the current row reports its size.
        self._offsets.append(end)
        if depth:
            self[len(self) - 1]
            raise GmsaError(f"{self._path}, line {last_line}: not valid JSON (the list is not closed).")

    def _scan_brackets(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the offset and line of each bracket outside a string, and of the quote of an unterminated string."""
        line, pending = 1, b""
        for offset, block in self._read_blocks():
            offset, block, pending = offset - len(pending), pending + block, b""
            for match in _NEXT_BRACKET.finditer(block):
                line += block.count(b"\n", *match.span())
                index = match.start(1)
                if match[1] == b'"' and block.find(b"\n", index) < 0 and len(block) - index <= MAX_ROW_BYTES:
                    pending = block[index:]  # The string may end in the next block.
                    break
                if match[1]:
                    yield offset + index, line, match[1]


def _starts_list_of_rows(text: str, is_row_element: Callable[[Any], bool]) -> bool:
    if not (match := re.match(r"\s*\[\s*([\[\]{])", text)):
        return False
    try:
        return match[1] != "{" or not is_row_element(json.JSONDecoder().raw_decode(text, match.start(1))[0])
    except (ValueError, RecursionError):
        return True  # Reading the first row reports the error.
