"""Pictures as people save them, read as upright RGB. A source is a path or a `data:` URI."""

import base64
import io
import mimetypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from jumar.data.rows import RowError

MAX_PIXELS = 80_000_000  # of a picture or a frame

Frame = NDArray[np.uint8]  # [height, width, 3]

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}


def image_size(source: str) -> tuple[int, int]:
    """Height and width. A file that ends as it should is not decoded."""
    with _opened(source) as (image, file):
        place = file.tell()
        file.seek(max(file.seek(0, io.SEEK_END) - 16, 0))
        is_whole = image.format in _END_MARKS and _END_MARKS[image.format] in file.read()
        file.seek(place)
        on_its_side = _orientation(image) in (5, 6, 7, 8)
        if not is_whole:
            image.load()
        return (image.width, image.height) if on_its_side else (image.height, image.width)


def read_image(source: str) -> Frame:
    """What is transparent becomes white."""
    with _opened(source) as (image, _):
        is_turned = _orientation(image) != 1
        picture = ImageOps.exif_transpose(image) if is_turned else image
        if picture.mode.startswith("I;16"):  # Pillow would clip it to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return np.array(picture.convert("RGB"))


def data_uri(content: bytes, kind: str = "application/octet-stream") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def embedded(source: str, kind: str) -> str:
    """As a `data:` URI, for a service that can't read this machine's files."""
    if source.startswith("data:"):
        return source
    with open_source(source, kind) as file:
        usual = "image/png" if kind == "image" else "video/mp4"
        return data_uri(file.read(), mimetypes.guess_type(source)[0] or usual)


@contextmanager
def open_source(source: str, kind: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong inside is raised as a RowError that names the file."""
    inline = source.startswith("data:")
    name = f"an embedded {kind}" if inline else f"the {kind} {source[:300]}"
    try:
        if not inline and not Path(source).is_file():
            raise RowError("there is no such file")
        with io.BytesIO(base64.b64decode(source.partition(",")[2])) if inline else Path(source).open("rb") as file:
            yield file
    except RowError as error:
        raise RowError(f"{name} can't be used: {error}") from None
    except Exception as error:  # decoders fail in every way
        raise RowError(f"{name} is damaged or of an unknown format: {error}") from None


def check_area(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise RowError(f"its {width} x {height} pixels are above the limit of {MAX_PIXELS:,}")


@contextmanager
def _opened(source: str) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    with open_source(source, "image") as file:
        Image.init()
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            raise RowError(f"its pixels are above the limit of {MAX_PIXELS:,}") from None
        except Image.UnidentifiedImageError:
            raise RowError(f"it is damaged, or none of {', '.join(_FORMATS)}") from None
        check_area(image.height, image.width)
        if image.format == "TIFF":  # which Pillow turns upright as it loads
            image.load()
        yield image, file


def _orientation(image: Image.Image) -> int:
    # The base class's method reads the header alone, where PNG's would decode the picture.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
