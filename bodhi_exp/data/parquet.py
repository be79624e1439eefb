"""Parquet files whose images stay on disk until they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import xxhash

from bodhi_exp.core.errors import InputError

_READING = Lock()  # or each thread would read its own copy of a row group, which can be gigabytes


@dataclass(frozen=True)
class ImageCell:
    """Where an embedded image lies, and the digest of its bytes."""

    file: Path
    group: int
    row: int
    column: str
    digest: str

    def read(self) -> bytes:
        """Return the bytes of the image's file."""
        with _READING:
            column = _column(self.file, self.group, self.column, self.file.stat().st_mtime_ns)
        return bytes(_content(column[self.row].as_py()))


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
                            digest = xxhash.xxh3_128_hexdigest(value)
                            values[name] = ImageCell(file, group, number, name, digest)
                    yield values
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {file} as Parquet ({error}). Download or export it again.") from None
