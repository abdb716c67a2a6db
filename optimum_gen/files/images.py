"""Decodes an image's file. Pillow is imported only when there is one, since it belongs to an extra."""

import io
from typing import Any

from optimum_gen.errors import InputError, first_line

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow has dozens more, and runs other programs for some


def require_few_pixels(size: tuple[int, int], most: int) -> None:
    if size[0] * size[1] > most:
        raise InputError(f"it has {size[0]} x {size[1]} pixels, and the limit is {most} (max_image_pixels).")


def decode(file: bytes, most_pixels: int) -> Any:
    """The first frame as an upright RGB image. Its size is checked from the header, before any pixel is read."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        require_few_pixels(image.size, most_pixels)
        return _upright_rgb(image)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"it has too many pixels. The limit is {most_pixels} (max_image_pixels).") from error
    except UnidentifiedImageError as error:
        raise InputError(f"it is no image in any of these formats: {', '.join(FORMATS)}.") from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(f"its file is damaged ({first_line(error)}).") from error


def as_file(image: Any, most_pixels: int) -> bytes:
    """A Pillow image as a file that `decode` reads without loss."""
    require_few_pixels(image.size, most_pixels)
    file = io.BytesIO()
    try:
        _upright_rgb(image).save(file, "BMP")
    except (OSError, ValueError) as error:
        raise InputError(f"its pixels cannot be read ({first_line(error)}).") from error
    return file.getvalue()


def _upright_rgb(image: Any) -> Any:
    """Turned by its EXIF tag, and on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # a plain conversion would clip all but the darkest greys to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
