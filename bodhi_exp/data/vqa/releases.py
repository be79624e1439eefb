"""A benchmark in either of its forms: the authors' files, or a Parquet release on disk or on the Hub.

A download leaves out VQAv2's test shards, which have no answers, and GQA's answerless and `_all` parts. The Hub's
VQAv2 calls val2014 `validation`, and either name works in both forms.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder, walk_files
from bodhi_exp.core.hub import download
from bodhi_exp.data.parquet import ImageCell
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.records import Record, as_text
from bodhi_exp.data.vqa.source import Subsets
from bodhi_exp.data.vqa.stored import StoredSource
from bodhi_exp.data.vqa.table_files import read_records

HUB_PREFIX = "hf:"
_SYNONYMS = (("train2014", "train"), ("val2014", "validation", "validate", "val"))  # among releases


def photo_at(value: object, folder: Path, max_pixels: int) -> Photo:
    """Return the photograph that a cell embeds, or names relative to `folder`."""
    if isinstance(value, ImageCell):
        return Photo(value.digest[:16], value, max_pixels=max_pixels)
    name = as_text(value).replace("\\", "/")
    return Photo(name, folder / Path(name).expanduser(), max_pixels=max_pixels)


@dataclass(frozen=True, kw_only=True)
class Benchmark(StoredSource):
    """A public data set.

    Args:
        root: A folder, or `hf:OWNER/NAME` for a Parquet release on the Hugging Face Hub.
    """

    root: str

    unwanted: ClassVar[Sequence[str]] = ()  # files on the Hub that are fetched only if `subset` names them

    @abstractmethod
    def official(self) -> Subsets:
        """Return the subsets that `folder` holds in the authors' layout."""

    @abstractmethod
    def expected(self) -> str:
        """Name the authors' files, for an error message."""

    @abstractmethod
    def question(self, record: Record, photo: Photo, number: str) -> Question:
        """Return a record's question. `number` identifies one that has no id of its own."""

    @property
    def spellings(self) -> Sequence[str]:
        synonyms = next((names for names in _SYNONYMS if self.subset in names), ())
        return [*super().spellings, *synonyms]

    @property
    def _patterns(self) -> tuple[Sequence[str], Sequence[str]]:
        """The files to take from the Hub, and those to leave."""
        if self.subset is None or self.subsets_share_images:
            return ["*.parquet"], self.unwanted
        return [f"*{name}*.parquet" for name in dict.fromkeys(self.spellings)], ()

    @cached_property
    def folder(self) -> Path:
        """The folder that holds the data set. A release on the Hub is downloaded first."""
        if self.root.startswith(HUB_PREFIX):
            return download(self.root.removeprefix(HUB_PREFIX), *self._patterns, kind="dataset")
        return existing_folder(self.root, "dataset.root")

    def _shards(self) -> list[Path]:
        files = [file for file in walk_files(self.folder) if file.suffix == ".parquet"]
        if not self.root.startswith(HUB_PREFIX):
            return files

        def matches(file: Path, patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(file.relative_to(self.folder).as_posix(), one) for one in patterns)

        wanted, unwanted = self._patterns  # the folder also holds whatever other runs have fetched
        return [file for file in files if matches(file, wanted) and not matches(file, unwanted)]

    def subsets(self) -> Subsets:
        found = self.official() or self.released(self._shards())
        of_part = f" of dataset.subset={self.subset}" if self.subset else ""
        problem = f"dataset.root={self.root} holds neither {self.expected()} nor Parquet files{of_part}."
        require((found, problem))
        return found

    def released(self, files: Sequence[Path]) -> Subsets:
        """Return the subsets of a release whose files are named like train-00000-of-00002.parquet."""
        shards = defaultdict(list)
        for file in files:
            shards[file.parent.name if file.stem.isdecimal() else file.stem.split("-")[0]].append(file)
        return {
            name: self.reader(self._read_shards, name, files, self.folder) for name, files in shards.items()
        }

    def answered(self, files: Sequence[Path]) -> Iterator[Record]:
        """Yield the records of all files but those of a test set whose answers are withheld."""
        for file in files:
            records = list(read_records(file))
            if any(record.answers() for record in records):
                yield from records

    def _read_shards(self, subset: str, files: Sequence[Path], folder: Path) -> Iterator[Question]:
        for number, record in enumerate(self.answered(files)):
            if not record.raw("image"):
                raise InputError(f"{record.place} has no image: use a release that embeds its images.")
            photo = photo_at(record.raw("image"), folder, self.max_pixels)
            yield self.question(record, photo, f"{subset}-{number}")


def answers_of(record: Record, column: str | None = None, advice: str = "") -> tuple[str, ...]:
    """Return a record's answers, of which there must be one."""
    if not (answers := record.answers(column)):
        raise InputError(f"{record.place} has no answer: fill it in, or remove the record{advice}.")
    return answers
