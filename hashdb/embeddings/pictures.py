"""A picture file as the upright RGB picture that a person would see."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hashdb.errors import InputError
from hashdb.limits import MAX_PIXELS

THUMBNAIL_SIDE = 160
#: Models scale the shorter side to a fixed size, so a sliver would grow without bound.
MOST_ELONGATED = 50
#: Pillow also reads formats that it hands to other programs, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def upright(given: bytes | Path | Image.Image) -> Image.Image:
    """Transparent parts are laid on white."""
    try:
        if isinstance(given, Image.Image):
            return _as_seen(given)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(io.BytesIO(given) if isinstance(given, bytes) else given, formats=FORMATS) as picture:
                return _as_seen(picture)
    except Image.DecompressionBombError:
        problem = f"has more than {MAX_PIXELS:,} pixels, which is the limit"
    except FileNotFoundError:
        problem = "does not exist"
    except UnidentifiedImageError:
        problem = "is corrupt, or in a format that hashdb does not read"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        problem = f"cannot be read: {error}"
    raise InputError(f"the picture {given} {problem}" if isinstance(given, Path) else f"the picture {problem}")


def _as_seen(picture: Image.Image) -> Image.Image:
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(picture.size) > MOST_ELONGATED * min(picture.size):
        picture = picture.resize(
            (min(picture.width, MOST_ELONGATED * picture.height), min(picture.height, MOST_ELONGATED * picture.width))
        )
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # 16 bits a pixel, which `convert` would clip to white
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def thumbnail(picture: Image.Image) -> bytes:
    small, jpeg = picture.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    small.info.clear()
    small.save(jpeg, "JPEG", quality=82)
    return jpeg.getvalue()
