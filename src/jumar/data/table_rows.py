"""Rows from CSV and TSV, as spreadsheets and scripts write them."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from jumar.data.decoding import NOT_TEXT, bounded_lines, is_undecoded
from jumar.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row, Unreadable, plain_name
from jumar.errors import InputError

log = logging.getLogger(__name__)

_HEADER_WITHIN = 30  # lines


def read_table(file: IO[str], name: str, known: frozenset[str]) -> Iterator[Row | Unreadable]:
    """`known` holds the plain names of columns that can be used: they tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = bounded_lines(file)
    top = list(islice(lines, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    number, delimiter, header = _find_header(top, name, known)
    if re.search(r"\w", "".join(line for line in top[: number - 1] if not line.startswith("sep="))):
        log.warning(f"{name}:{number} is read as the header, and the lines above it as a title.")
    if len(header) == 1:
        delimiter = "\0"  # a lone column's commas are text, quoted or not
    padded = f"{delimiter} " in top[number - 1] and delimiter != "\t"
    record: list[str] = []  # the lines of the row being read

    def feed() -> Iterator[str]:
        for line in chain(top[number:], lines):
            record.append(line)
            if len(line) > MAX_ROW_SIZE:
                raise csv.Error("field larger than field limit")
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=padded)
    after = number + 1
    while True:
        after += len(record)
        record.clear()
        origin = f"{name}:{after}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cells = record[0].rstrip("\n").split(delimiter)
            if "limit" in str(error):
                raise InputError(f"{origin}: {TOO_LARGE}, or a quote is never closed.") from None
            # TSV is often written with no quoting, so that a cell may just begin with a quotation.
            if delimiter != "\t" or len(record) > 1 or len(cells) != len(header):
                raise InputError(
                    f'{origin}: a quoted cell is not closed properly ({error}). Write a quote inside a cell as "".'
                ) from None
        if cells is None:
            return
        if "".join(cells).strip() in ("", "```") or [cell.strip(" \ufeff") for cell in cells] == header:
            continue  # a blank row, a closing fence, or the header again where two files were joined
        if any(map(is_undecoded, cells)):
            yield Unreadable(origin, NOT_TEXT)
        elif "".join(cells[_width(header) :]).strip():
            yield Unreadable(origin, f"the row has more cells than the header. Quote cells that hold {delimiter!r}")
        else:
            cells += [""] * (len(header) - len(cells))
            yield Row({column: cell for column, cell in zip(header, cells, strict=False) if column}, origin)


def _width(header: list[str]) -> int:
    return max(index for index, column in enumerate(header, 1) if column)


def _find_header(top: list[str], name: str, known: frozenset[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names."""
    best, most = None, 0
    for number, line in enumerate(top, 1):
        for delimiter in "\t,;|" if ".tsv" in name.lower() else ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            count = len(known.intersection(map(plain_name, cells)))
            if count > most:
                best, most = (number, delimiter, [cell.strip(" \ufeff") for cell in cells]), count
        if most > 1:
            break
    if best is None:
        first = next(line for line in top if line.strip()).strip()
        raise InputError(
            f"{name}:1: no header with a known column was found; the file starts with {first[:80]!r}. "
            "Add a header row, or name its columns in data.columns, as in {prompt: title, completion: body}."
        )
    for column, count in Counter(plain_name(column) for column in best[2] if column).items():
        if count > 1:
            raise InputError(f"{name}:{best[0]}: the header has the column '{column}' twice. Rename one.")
    return best
