"""A benchmark in either of its forms: the authors' files, or a Parquet release on disk or on the Hub."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder, walk_files
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question, Subsets, VqaSource
from bodhi_exp.data.vqa.parquet import Cell, EmbeddedPhoto
from bodhi_exp.data.vqa.records import Record, as_text, read_records

HUB_PREFIX = "hf:"


def photo_at(value: object, folder: Path, max_pixels: int) -> Photo:
    """Return the photograph that a cell embeds, or names relative to `folder`."""
    if isinstance(value, Cell):
        return EmbeddedPhoto(value.digest[:16], value.file, max_pixels=max_pixels, cell=value)
    name = as_text(value).replace("\\", "/")
    return Photo(name, folder / Path(name).expanduser(), max_pixels=max_pixels)


def _download(name: str, subset: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=f"*{subset or ''}*.parquet"))
    except Exception as error:  # the Hub client's errors share no base class
        advice = "Check the name and your connection, or give a folder."
        raise InputError(f"Cannot get the data set {name} ({type(error).__name__}). {advice}") from None


@dataclass(frozen=True, kw_only=True)
class Benchmark(VqaSource):
    """A public data set.

    Args:
        root: A folder, or `hf:OWNER/NAME` for a Parquet release on the Hugging Face Hub.
        max_file_gb: Refuse a larger JSON file.
    """

    root: str
    max_file_gb: float = 2.0

    @abstractmethod
    def official(self) -> Subsets:
        """Return the subsets that `folder` holds in the authors' layout."""

    @abstractmethod
    def expected(self) -> str:
        """Name the authors' files, for an error message."""

    @abstractmethod
    def question(self, record: Record, photo: Photo, number: str) -> Question:
        """Return a record's question. `number` identifies one that has no id of its own."""

    @cached_property
    def folder(self) -> Path:
        if self.root.startswith(HUB_PREFIX):
            return _download(
                self.root.removeprefix(HUB_PREFIX), None if self.subsets_share_images else self.subset
            )
        return existing_folder(self.root, "dataset.root")

    def subsets(self) -> Subsets:
        found = self.official() or self.released(
            [f for f in walk_files(self.folder) if f.suffix == ".parquet"]
        )
        require((found, f"dataset.root={self.root} holds neither {self.expected()} nor Parquet files."))
        return found

    def released(self, files: Sequence[Path]) -> Subsets:
        """Return the subsets of a release whose files are named like train-00000-of-00002.parquet."""
        shards = defaultdict(list)
        for file in files:
            shards[file.parent.name if file.stem.isdecimal() else file.stem.split("-")[0]].append(file)
        return {name: partial(self._read_shards, name, files) for name, files in shards.items()}

    def answered(self, files: Sequence[Path]) -> Iterator[Record]:
        """Yield the records of all files but those of a test set whose answers are withheld."""
        for file in files:
            records = list(read_records(file, self.max_file_gb))
            if any(record.answers() for record in records):
                yield from records

    def _read_shards(self, subset: str, files: Sequence[Path]) -> Iterator[Question]:
        for number, record in enumerate(self.answered(files)):
            require(
                (record.raw("image"), f"{record.place} has no image: use a release that embeds its images.")
            )
            photo = photo_at(record.raw("image"), self.folder, self.max_pixels)
            yield self.question(record, photo, f"{subset}-{number}")


def answers_of(record: Record) -> tuple[str, ...]:
    answers = record.answers()
    require((answers, f"{record.place} has no answer: fill it in, or remove the record."))
    return answers
