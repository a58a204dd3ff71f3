"""Turns a file's bytes into lines of text, whatever program saved it."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, AnyStr

from jumar.data.rows import MAX_ROW_SIZE

NOT_TEXT = "the row is not valid text in the file's encoding. Save the file as UTF-8"

_MARKS = [
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte


def open_raw(path: str) -> IO[bytes]:
    if "://" not in path:
        return Path(path).open("rb")
    from fsspec.core import url_to_fs

    system, inner = url_to_fs(path)
    return system.open(inner, "rb", block_size=1 << 19)  # the default would fetch many times a block's size


def is_gzip(file: IO[bytes]) -> bool:
    start = file.read(2)
    file.seek(0)
    return start == b"\x1f\x8b"


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    with open_raw(path) as file:
        yield gzip.GzipFile(fileobj=file) if is_gzip(file) else file


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line end reads as a newline. A bad byte spoils its own row only: see `is_undecoded`."""
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, errors="surrogateescape")


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def bounded_lines(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """Yields only the start of a line above MAX_ROW_SIZE, itself above that size, so that none can fill the memory."""
    while line := file.readline(MAX_ROW_SIZE + 1):
        yield line
        while len(line) > MAX_ROW_SIZE and line[-1:] not in ("\n", b"\n"):
            line = file.readline(MAX_ROW_SIZE + 1)


def guess_encoding(head: bytes, western: bool) -> str:
    """UTF-8 unless the start of the file clearly says otherwise. `western` allows Windows-1252."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"

    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    bad = len(_UNDECODED.findall(text))
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    if bad <= good:
        return "utf-8"
    # Chinese puts high bytes in pairs; Western text has them one by one, among ASCII letters.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", head)]
    alone = runs.count(1) / len(runs)
    if alone < 0.2 and _is_chinese(head):
        return "gb18030"
    return "cp1252" if western and alone > 0.6 and not good else "utf-8"


def _is_chinese(head: bytes) -> bool:
    """Most byte pairs are valid GBK, so ask also that nearly all be everyday characters."""
    text = codecs.getincrementaldecoder("gb18030")("replace").decode(head)
    wide = re.sub(r"[\x00-\x7f]+", "", text)
    leads = wide.encode("gb2312", "ignore")[::2]
    return sum(lead <= 0xA3 or 0xB0 <= lead <= 0xD7 for lead in leads) >= 0.9 * len(wide)
