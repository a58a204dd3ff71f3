"""A grid game's board as a picture."""

import base64
import io
from functools import lru_cache
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw

SIDE = 32  # pixels, which is one token of Qwen's vision models


class Tile(NamedTuple):
    ground: str
    colour: str = ""
    shape: Literal["circle", "square", ""] = ""

    def __str__(self) -> str:
        return f"a {self.colour} {self.shape} on {self.ground}" if self.shape else f"plain {self.ground}"


@lru_cache(maxsize=4096)  # a group's members come to the same boards
def drawn(board: tuple[tuple[Tile, ...], ...]) -> str:
    """A PNG, as a `data:` URI."""
    picture = Image.new("RGB", (SIDE * len(board[0]), SIDE * len(board)))
    pen = ImageDraw.Draw(picture)
    for row, tiles in enumerate(board):
        for column, tile in enumerate(tiles):
            left, top = SIDE * column, SIDE * row
            pen.rectangle((left, top, left + SIDE - 1, top + SIDE - 1), tile.ground, outline="grey")
            if tile.shape:
                draw = pen.ellipse if tile.shape == "circle" else pen.rectangle
                draw((left + 6, top + 6, left + SIDE - 7, top + SIDE - 7), tile.colour)
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
