"""A picture file as the upright RGB picture that a person would see."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from hashdb.errors import Error, InputError, missing_extra, summary
from hashdb.limits import MAX_PIXELS

THUMBNAIL_SIDE = 160
#: Models scale the shorter side to a fixed size, so a sliver would grow without bound.
MOST_ELONGATED = 50
#: Pillow also reads formats that it hands to other programs, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
#: A deep picture whose brightest pixel is under this share of white is scaled to that pixel, as a 12-bit scan needs.
DARKEST = 1 / 8

_TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
_FIRST_READ = "hashdb_first_read"


def upright(given: bytes | Path | Image.Image) -> Image.Image:
    """Transparent parts are laid on white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of large pictures and odd tags
            if isinstance(given, Image.Image):
                return _as_seen(given)
            with io.BytesIO(given) if isinstance(given, bytes) else given.open("rb") as file:
                return _read(file)
    except Image.DecompressionBombError:
        problem = f"has more than {MAX_PIXELS:,} pixels, which is the limit"
    except FileNotFoundError:
        problem = "does not exist"
    except UnidentifiedImageError:
        problem = "is corrupt, or in a format that hashdb does not read"
    except (Error, MemoryError):
        raise
    except Exception as error:  # a decoder passes on whatever a damaged file makes it trip over
        problem = f"cannot be read: {summary(error)}"
    raise InputError(f"the picture {given} {problem}" if isinstance(given, Path) else f"the picture {problem}")


def as_first_read(picture: Image.Image) -> Image.Image | None:
    """For a result of `upright`: what the first recipe makes of the same file, if that is another picture."""
    first: Image.Image | None = picture.info.pop(_FIRST_READ, None)
    return first if first and first.tobytes() != picture.tobytes() else None


def _read(file: IO[bytes]) -> Image.Image:
    try:
        picture = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp" or file.read(4) not in HEIC_BRANDS:
            raise
        return _as_seen(_heic(file))
    has_two_bytes = picture.mode.startswith("RGB") and any(";16" in _raw_mode(tile) for tile in picture.tile)
    seen = _as_seen(picture)
    if has_two_bytes and picture.format in ("PNG", "TIFF") and not picture.convert("RGB").getbbox():
        first, seen = seen, _as_seen(_low_bytes(Image.open(file, formats=FORMATS)))
        seen.info[_FIRST_READ] = first
    return seen


def _heic(file: IO[bytes]) -> Image.Image:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise missing_extra("heic", "Reading HEIC", error) from error
    file.seek(0)
    _refuse_large((found := pillow_heif.open_heif(file)).size)
    picture: Image.Image = found.to_pillow()
    return picture


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _low_bytes(picture: ImageFile.ImageFile) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colours, so a file that holds 0-255 is read in the other byte order."""
    for place, tile in enumerate(picture.tile):
        mode = _raw_mode(tile)[:-1] + ("L" if _raw_mode(tile).endswith("B") else "B")
        picture.tile[place] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
    return picture


def _refuse_large(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _as_seen(picture: Image.Image) -> Image.Image:
    _refuse_large(picture.size)
    if max(picture.size) > MOST_ELONGATED * min(picture.size):
        picture = picture.resize(
            (min(picture.width, MOST_ELONGATED * picture.height), min(picture.height, MOST_ELONGATED * picture.width))
        )
    picture = _turned(picture)
    if picture.mode[0] in "IF":  # deep grey, which `convert` would clip
        values = np.asarray(picture)
        seen = Image.fromarray(_in_eight_bits(values)).convert("RGB")
        first = picture if picture.mode == "F" else Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
        seen.info[_FIRST_READ] = first.convert("RGB")
        return seen
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _turned(picture: Image.Image) -> Image.Image:
    """Not by Pillow's `exif_transpose`, which also writes the other tags back, and fails on a mistyped one."""
    picture.load()  # which already turns a TIFF
    turn = None
    with suppress(Exception):  # the pixels are sound, whatever state the tags are in
        turn = _TURNS.get(int(picture.getexif().get(ExifTags.Base.Orientation, 1)))
    return picture if turn is None else picture.transpose(turn)


def _in_eight_bits(values: Any) -> Any:
    """No file says which value is white, so it is the first of 1, 255 and 65,535 that no pixel exceeds."""
    finite = values[np.isfinite(values)]
    black, brightest = float(finite.min(initial=0)), float(finite.max(initial=0))
    white = next((white for white in (1, 255, 65535) if brightest <= white), brightest)
    if black < 0 or 0 < brightest < DARKEST * white:
        white = brightest
    elif white == 65535 and values.dtype.kind != "f":
        return (values >> 8).astype(np.uint8)
    return np.nan_to_num((values - black) / (white - black) * 255).clip(0, 255).round().astype(np.uint8)


def sample() -> Image.Image:
    """Stores recognise a function by its vector for this picture, so it can never change."""
    down, across = np.indices((64, 64))
    return Image.fromarray(np.dstack([4 * down, 4 * across, 4 * (down ^ across)]).astype(np.uint8))


def thumbnail(picture: Image.Image) -> bytes:
    small, jpeg = picture.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    small.info.clear()
    small.save(jpeg, "JPEG", quality=82)
    return jpeg.getvalue()
