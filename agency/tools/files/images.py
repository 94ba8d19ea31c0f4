"""Making an image file into an attachment that any vendor accepts."""

import io
import logging
import re
from typing import Any

from agency._util.checks import import_extra
from agency.errors import MissingExtraError, ToolError
from agency.messages import Attachment

logger = logging.getLogger(__name__)

LARGEST = 50 * 2**20

_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{7,}?\0|RIFF....WEBP", re.DOTALL)
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MOST_PIXELS = 64_000_000  # A small file can unpack to any size.
_LONGEST_SIDE = 2000  # Anthropic's limit for a request with more than 20 images.
_MOST_BYTES = 2**20  # Every later request carries the image again, and a request may take 20 or 32 MB.
_ORIENTATION = 0x0112  # A tag of EXIF.


def is_image(data: bytes) -> bool:
    """Judge a file by its first bytes, whatever its name."""
    return bool(_SIGNATURE.match(data[:1024]))


def shown(path: str, data: bytes) -> list[str | Attachment]:
    """Return a line about the image, and the image. A model without vision gets only the line, and a note."""
    try:
        import_extra("PIL", extra="images", feature="Showing an image file")
    except MissingExtraError as error:
        logger.warning("%s", error)
        raise ToolError(f"{path} is an image, and the user has not installed the 'images' extra.") from None
    from PIL import Image

    if len(data) > LARGEST:
        raise ToolError(f"{path} is an image of more than 50 MiB, which is too large.")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            about = f"{path} is an image of {image.width} by {image.height} pixels."
            if image.width * image.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            is_animated = getattr(image, "is_animated", False)
            is_small = max(image.size) <= _LONGEST_SIDE and len(data) <= _MOST_BYTES
            image.draft(None, (_LONGEST_SIDE, _LONGEST_SIDE))  # This unpacks a large JPEG at a smaller size.
            image.load()  # A vendor would refuse the whole request for an image that is cut short.
            if is_small and not is_animated and image.getexif().get(_ORIENTATION, 1) == 1:
                return [about, Attachment(data, Image.MIME[image.format or ""])]
            attachment, (width, height) = _reduced(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ToolError(f"{path} is an image of more than 64 million pixels, which is too large.") from None
    except Exception:  # Besides OSError, Pillow raises SyntaxError, ValueError, EOFError and others.
        raise ToolError(f"{path} begins like an image, but is damaged.") from None
    return [
        f"{about} {'Its first frame' if is_animated else 'It'} is shown at {width} by {height}.",
        attachment,
    ]


def _reduced(original: Any) -> tuple[Attachment, tuple[int, int]]:
    """Return an upright still within the limits, and its size. PNG comes first, as it keeps text sharp."""
    from PIL import Image, ImageOps

    if original.mode in ("L", "RGB", "RGBA"):  # Each copy of a large image can take 256 MB.
        original.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image = ImageOps.exif_transpose(original)
    if image.mode == "I;16":  # `convert` would clip these values to 255, and not scale them.
        image = image.point(lambda value: value / 256)
    image = image.convert("RGBA")
    side = min(max(image.size), _LONGEST_SIDE)
    while True:
        image.thumbnail((side, side))
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        for kind, still in (("png", image), ("jpeg", on_white)):
            still.save(output := io.BytesIO(), kind, quality=85)
            if output.tell() <= _MOST_BYTES:
                return Attachment(output.getvalue(), f"image/{kind}"), image.size
        side = side * 3 // 4
