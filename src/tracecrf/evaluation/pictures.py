"""Two-by-two matrices as pictures, drawn with Pillow: a matplotlib figure takes longer than most fits."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

PICTURE_SIZE = (720, 500)
_CLASSES = ("normal", "intrusion")
_LEFT, _TOP, _CELL_WIDTH, _CELL_HEIGHT = 220, 120, 240, 180


def matrix_picture(matrix: NDArray, rows: str, columns: str) -> bytes:
    """A PNG. Counts are shaded by their share of the row, and scores by their place in the range."""
    are_counts = matrix.dtype.kind == "i"
    if are_counts:
        shades = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    else:
        finite = np.clip(matrix, -50, 50)
        shades = np.nan_to_num((finite - finite.min()) / (np.ptp(finite) or 1))
    picture = Image.new("L", PICTURE_SIZE, 255)
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(38)

    def write(x: float, y: float, text: str, grey: int = 0) -> None:
        draw.text((x, y), text, fill=grey, font=font, anchor="mm")

    write(_LEFT + _CELL_WIDTH, 32, columns, 110)
    write(_LEFT / 2, _TOP - 32, rows, 110)
    for index, name in enumerate(_CLASSES):
        write(_LEFT + (index + 0.5) * _CELL_WIDTH, _TOP - 32, name)
        write(_LEFT / 2, _TOP + (index + 0.5) * _CELL_HEIGHT, name)
    for (row, column), value in np.ndenumerate(matrix):
        x, y, shade = _LEFT + column * _CELL_WIDTH, _TOP + row * _CELL_HEIGHT, shades[row, column]
        draw.rectangle((x, y, x + _CELL_WIDTH - 6, y + _CELL_HEIGHT - 6), fill=int(240 - 190 * shade))
        text = f"{value:,}" if are_counts else f"{value:.3g}"
        write(x + _CELL_WIDTH / 2, y + _CELL_HEIGHT / 2, text, 255 if shade > 0.5 else 0)
    png = io.BytesIO()
    picture.save(png, "PNG")
    return png.getvalue()
