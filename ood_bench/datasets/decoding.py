"""One image file to RGB pixels."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

_QUARTER_TURNS = (5, 6, 7, 8)

# Pillow refuses an image of over 178 million pixels before decoding it, and warns at half of that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Decoded(NamedTuple):
    pixels: np.ndarray
    """uint8 `[3, height, width]`, each side shrunk to the limit if it was longer."""
    original_size: tuple[int, int]
    """Height and width in the file, which random crops need for their aspect ratio."""


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255 and not scale them.
        values = np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535)
        if values.min() < 0 or values.max() > 1:
            raise ValueError("its values are outside 0..65535 (integers) or 0..1 (floats)")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode(file: Path, max_side: int) -> Decoded:
    with Image.open(file) as opened:
        turned = opened.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        original_size = (opened.width, opened.height) if turned else (opened.height, opened.width)
        opened.draft(None, (4 * max_side, 4 * max_side))
        image = _as_rgb(ImageOps.exif_transpose(opened))
    image = image.resize((min(image.width, max_side), min(image.height, max_side)), Image.Resampling.BILINEAR)
    return Decoded(np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1)), original_size)


def decode_cut_off(file: Path, max_side: int) -> Decoded:
    """Decodes what there is of a truncated file. Not for threads: Pillow's switch is global."""
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        return decode(file, max_side)
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
