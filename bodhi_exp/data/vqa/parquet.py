"""Parquet files whose images stay on disk until they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import xxhash
from PIL import Image

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.decoders import Samples
from bodhi_exp.data.images import UnreadableImageError
from bodhi_exp.data.photos import Photo

_READING = Lock()  # or each thread would read its own copy of a row group, which can be gigabytes


@dataclass(frozen=True)
class ImageCell:
    """Where an embedded image lies, and the digest of its bytes."""

    file: Path
    group: int
    row: int
    column: str
    digest: str


def is_parquet(file: Path) -> bool:
    """Tell by its name whether a file is Parquet."""
    return file.suffix.lower() in (".parquet", ".pq")


def _is_image(value: Any) -> bool:
    return isinstance(value, dict) and "bytes" in value


def _content(value: Any) -> Any:
    """Hugging Face stores an image as {"bytes": ..., "path": ...}, with either left empty."""
    value = value[0] if isinstance(value, list) and len(value) == 1 and _is_image(value[0]) else value
    return (value["bytes"] or value.get("path")) if _is_image(value) else value


@lru_cache(maxsize=2)
def _column(file: Path, group: int, column: str, _modified: int) -> Any:
    from pyarrow import parquet

    with parquet.ParquetFile(file) as table:
        return table.read_row_group(group, [column])[column]


@dataclass(frozen=True, kw_only=True)
class EmbeddedPhoto(Photo):
    """A photograph whose bytes lie in a cell of a Parquet file."""

    cell: ImageCell

    @contextmanager
    def _unpacked(self) -> Iterator[Photo]:
        cell = self.cell
        with _READING:
            column = _column(cell.file, cell.group, cell.column, cell.file.stat().st_mtime_ns)
        try:
            yield Photo(
                self.name, _content(column[cell.row].as_py()), max_pixels=self.max_pixels, scale=self.scale
            )
        except UnreadableImageError as error:
            raise UnreadableImageError(f"{cell.file}, image {self.name}: {error}") from None

    def load(self) -> Image.Image:
        with self._unpacked() as photo:
            return photo.load()

    def upright_size(self) -> tuple[int, int]:
        with self._unpacked() as photo:
            return photo.upright_size()

    def is_deep(self) -> bool:
        with self._unpacked() as photo:
            return photo.is_deep()

    def stored_samples(self) -> Samples | None:
        with self._unpacked() as photo:
            return photo.stored_samples()

    def _stored_digest(self) -> str:
        return self.cell.digest


def parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each row, with an `ImageCell` in place of every embedded image."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file) as table:
            for group in range(table.num_row_groups):
                parts = table.iter_batches(batch_size=64, row_groups=[group])
                for number, row in enumerate(row for part in parts for row in part.to_pylist()):
                    values = {name: _content(value) for name, value in row.items()}
                    for name, value in values.items():
                        if isinstance(value, bytes):
                            values[name] = ImageCell(
                                file, group, number, name, xxhash.xxh3_128_hexdigest(value)
                            )
                    yield values
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {file} as Parquet ({error}). Download or export it again.") from None
