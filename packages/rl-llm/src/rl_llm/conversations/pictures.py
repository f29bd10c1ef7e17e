"""Images as datasets give them: a file, bytes, a data URL or a PIL image."""

import base64
import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import require

MOST_PIXELS = 50_000_000


@dataclass(frozen=True)
class Picture:
    """An image that was found readable. Two are equal if their pixels are."""

    id: int
    """Below 0, and so no token's. It stands for the image among token ids."""
    size: tuple[int, int]
    source: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, value: Any, folder: Path = Path()) -> "Picture":
        """A relative path starts at `folder`."""
        if isinstance(value, cls):
            return value
        source = _source(value, folder)
        image = _opened(source)
        digest = hashlib.blake2b(repr(image.size).encode() + image.tobytes(), digest_size=7).digest()
        return cls(-1 - int.from_bytes(digest), image.size, source)

    def __str__(self) -> str:
        width, height = self.size
        return f"image {self.source.name if isinstance(self.source, Path) else f'of {width}x{height}'}"

    def open(self) -> Any:
        """As a PIL image in RGB."""
        return _opened(self.source)


def _source(value: Any, folder: Path) -> Any:
    if isinstance(value, Mapping):  # as Parquet stores an image, or as OpenAI's messages do
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str) and value.startswith("data:"):
        return base64.b64decode(value.partition(",")[2])
    if isinstance(value, str) and value.lower().startswith(("http:", "https:")):
        raise ValueError(f"The image {value:.80} is not fetched. Download it, and name the file.")
    if isinstance(value, str | Path):
        return (folder / Path(str(value).strip()).expanduser()).absolute()
    if not (isinstance(value, bytes) or hasattr(value, "getpixel")):
        raise ValueError(f"Found the image {value!r:.80}, but need a file's name, bytes or a PIL image.")
    return value


def _opened(source: Any) -> Any:
    pil, name = require("PIL.Image", "pillow"), source if isinstance(source, Path) else "given"
    try:
        image: Any = io.BytesIO(source) if isinstance(source, bytes) else source
        image = image if hasattr(image, "getpixel") else pil.open(image)
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"The image {name} has more than {MOST_PIXELS:,} pixels. Scale it down.")
        image = require("PIL.ImageOps").exif_transpose(image).convert("RGBA")
    except pil.UnidentifiedImageError:
        raise ValueError(f"Cannot read the image {name}: it is in no format that Pillow knows.") from None
    except (OSError, pil.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {name}: {getattr(error, 'strerror', None) or error}."
        ) from None
    # What is transparent shows as white, as it does on a page.
    return pil.alpha_composite(pil.new("RGBA", image.size, "white"), image).convert("RGB")
