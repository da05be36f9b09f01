"""Cuts an image file into the vision encoder's tiles, and gives the tokens that stand for them.

A *tile* is one square input of the ViT, and `VisionConfig` is the `model.vision` section. In the text, each tile is a
run of *placeholder* tokens, whose embeddings the model replaces with the tile's features. `ImageTiling` counts them
when the data is tokenized, and `tiles_of` reads the pixels when a batch is made. Nothing but their order pairs the two,
so `ImageTiling.ids` and `tiles_of` must agree on it, and on the thumbnail. `BadEntryError` rejects one example.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import fsspec
import numpy as np

from mxla.config.families import VisionConfig
from mxla.data.chat.conversations import BadEntryError
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import import_extra

MOST_PIXELS = 2**26  # A guard against a small file that decodes to a huge image.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow runs no other program for these.
_ORIENTATION = 274  # The EXIF tag for orientation. Its values 5 to 8 swap the width and the height.

type Grid = tuple[int, int]  # Columns and rows of tiles.


def _pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "vision", "A vision-language model")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Opens an image, and turns every failure into `BadEntryError`. Only the header is read before the size check."""
    pil = _pillow()
    too_large = f"the image {path!r} has more than {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with fsspec.open(path) if "://" in path else open(path, "rb") as file:
            with warnings.catch_warnings(action="ignore", category=pil.DecompressionBombWarning):
                image = pil.open(file, formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise BadEntryError(too_large)
            yield image
    except BadEntryError:
        raise
    except pil.DecompressionBombError:
        raise BadEntryError(too_large) from None
    except FileNotFoundError:
        raise BadEntryError(f"there is no image {path!r}.") from None
    except pil.UnidentifiedImageError:
        raise BadEntryError(f"{path!r} is no image, or none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Each format's decoder has errors of its own.
        raise BadEntryError(
            f"the image {path!r} cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None


def as_shown(image: Any) -> Any:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    pil = _pillow()
    image = _pillow("ImageOps").exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip 16-bit and floating greys.
        levels = np.asarray(image) * (255 if image.mode == "F" else 1 / 257)  # 65535 / 257 is 255.
        image = pil.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclasses.dataclass(frozen=True)
class ImageTiling:
    """The part of `model.vision` that decides an image's tokens. A change of a field tokenizes the data again."""

    size: int  # Pixels along a tile's side.
    most: int  # The most tiles in an image's grid.
    tokens: int  # Placeholder tokens for each tile.
    tags: bool  # Whether a tag such as `<tile_1>` precedes each tile.
    token: int  # The placeholder's id.

    @classmethod
    def of(cls, vision: VisionConfig) -> "ImageTiling":
        """Returns the tiling that these settings give. `vision.image_token` must already be set."""
        assert vision.image_token is not None
        return cls(vision.image_size, vision.tiles, vision.tile_tokens, vision.tile_tags, vision.image_token)

    def grid(self, path: str) -> Grid:
        """Chooses the grid of tiles whose aspect ratio is nearest to the image's.

        Of two such grids the larger wins if the image fills over half of it, as in InternVL and NVLM.
        """
        with _opened(path) as image:
            # Pillow gives a TIFF's size as it is shown, and the others' as they are stored.
            # With one tile there is only one grid, so the orientation does not matter.
            turned = self.most > 1 and image.format != "TIFF" and image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
            width, height = image.size
            if turned:
                width, height = height, width

        grids = [(columns, rows) for columns in range(1, self.most + 1) for rows in range(1, self.most // columns + 1)]

        def badness(grid: Grid) -> tuple[float, bool, int]:
            """Orders by aspect ratio. Ties go to the largest grid that is over half filled, or else the smallest."""
            columns, rows = grid
            count = columns * rows
            too_large = 2 * width * height <= count * self.size**2
            return abs(width / height - columns / rows), too_large, count if too_large else -count

        return min(grids, key=badness)

    def ids(self, grid: Grid, tokenizer: Tokenizer) -> list[int]:
        """Returns an image's placeholder tokens: those of each tile and, with several tiles, of a thumbnail."""
        count = grid[0] * grid[1]
        names: list[int | str] = list(range(1, count + 1))
        if count > 1:
            names.append("global_thumbnail")
        tags = tokenizer.encode([f"<tile_{name}>" for name in names]) if self.tags else [[]] * len(names)
        ids: list[int] = []
        for tag in tags:
            ids += tag
            ids += [self.token] * self.tokens
        return ids

    def expanded(self, ids: Sequence[int], mark: int, grids: Sequence[Grid], tokenizer: Tokenizer) -> list[list[int]]:
        """Returns a list of ids for each of `ids`: an image's placeholder tokens for each `mark`, and else the id.

        `mark` is the id of `<image>`, and `grids` has the grid of each image, in the order of the text.
        """
        if (marks := list(ids).count(mark)) != len(grids):
            raise BadEntryError(f"<image> stands {marks} times in the text, but there are {len(grids)} images.")
        remaining_grids = iter(grids)
        return [self.ids(next(remaining_grids), tokenizer) if token == mark else [token] for token in ids]


def tiles_of(path: str, grid: Sequence[int], vision: VisionConfig) -> np.ndarray:
    """Reads an image as uint8 [tiles, height, width, 3]: the grid's tiles row by row, and then the thumbnail.

    A grid of one tile has no thumbnail. The image is then stretched, padded or cropped to a square by `vision.fit`,
    except that it is always stretched if the model allows several tiles.
    """
    pil = _pillow()
    size = vision.image_size
    columns, rows = grid
    with _opened(path) as opened:
        image = as_shown(opened)

    resample = pil.Resampling[vision.resample.upper()]

    def resized(image: Any, width: int, height: int) -> np.ndarray:
        return np.asarray(image.resize((width, height), resample))

    if columns * rows > 1:
        tiles = resized(image, columns * size, rows * size).reshape(rows, size, columns, size, 3).swapaxes(1, 2)
        return np.concatenate([tiles.reshape(-1, size, size, 3), resized(image, size, size)[None]])
    shorter, longer = sorted(image.size)
    if vision.tiles > 1 or vision.fit == "stretch":
        return resized(image, size, size)[None]
    if vision.fit == "pad":
        image = image.reduce(longer // 8192 + 1)  # Otherwise a long strip would make a huge square.
        square = pil.new("RGB", (max(image.size),) * 2, tuple(int(255 * channel) for channel in vision.mean))
        square.paste(image, [(square.width - side) // 2 for side in image.size])
        return resized(square, size, size)[None]
    # The remaining case is `crop`: the shorter side is scaled to the tile, and the centre is kept.
    if longer > 64 * shorter:  # A long strip would grow huge, and only its middle is kept.
        image = _middle(image, *(min(side, 2 * shorter) for side in image.size))
    scaled = image.resize([size * side // shorter for side in image.size], resample)
    return np.asarray(_middle(scaled, size, size))[None]


def _middle(image: Any, width: int, height: int) -> Any:
    """Crops the image's centre."""
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
