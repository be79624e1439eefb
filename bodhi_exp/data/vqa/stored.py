"""Questions that are parsed once, and then taken from the cache one image at a time.

They are stored under the content of their files, so a changed file is always read again. Later runs only checksum
the files. The annotations of `dataset.masks` and `coco_questions` are parsed in every run.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from bodhi_exp.core.cache import Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.files import check_size, text_and_warning
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.parquet import ImageCell, is_parquet
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import packed, unpacked
from bodhi_exp.data.vqa.source import Listed, Listing, VqaSource
from bodhi_exp.data.vqa.stems import Stemmed, spelled_out

# They choose among the questions that were parsed, so one entry serves all their values.
_CHOOSING = ("subset", "split", "limit", "skip_unreadable", "max_pixels", "value_range", "masks")


def _encoded(questions: Sequence[Question]) -> bytes:
    source = questions[0].photo.source
    place = list(vars(source).values()) if isinstance(source, ImageCell) else [source]
    rows = [
        (q.id, q.text, [*map(spelled_out, q.answers)], q.score, q.kind, dict(q.attributes), q.image_id)
        for q in questions
    ]
    return json.dumps([place, rows], default=str, separators=(",", ":")).encode()


class _Files(Mapping[str, Sequence[Question]]):
    """The questions about each image file, which are decoded only when they are asked for."""

    def __init__(
        self, names: Sequence[str], text: torch.Tensor, edges: torch.Tensor, max_pixels: int
    ) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}
        self._text, self._edges, self._max_pixels = text.numpy(), edges.numpy(), max_pixels

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, name: str) -> list[Question]:
        number = self._numbers[name]
        start, end = self._edges[number : number + 2]
        (file, *cell), rows = json.loads(self._text[start:end].tobytes())
        photo = Photo(name, ImageCell(Path(file), *cell) if cell else Path(file), max_pixels=self._max_pixels)
        questions = []
        for id, text, spelled, *rest in rows:
            answers = tuple(one if isinstance(one, str) else Stemmed.of(*one) for one in spelled)
            questions.append(Question(id, photo, text, answers, *rest))
        return questions


def _entry(parts: Mapping[str, Iterable[Listed]], warnings: Iterable[str]) -> Entry:
    entry, index = {}, {}
    for number, (name, listed) in enumerate(parts.items()):
        listing = Listing.of(listed)
        chunks = [_encoded(questions) for questions in listing.files.values()]
        # The space is there because a tensor cannot be made of no bytes.
        entry[f"text{number}"] = torch.frombuffer(bytearray().join([*chunks, b" "]), dtype=torch.uint8)
        entry[f"edges{number}"] = torch.tensor([0, *accumulate(map(len, chunks))])
        index[name] = list(listing.files), listing.left_out
    return entry | {"index": packed(index), "warnings": packed(list(filter(None, warnings)))}


@dataclass(frozen=True, kw_only=True)
class StoredSource(VqaSource):
    """A data set whose questions lie in files.

    Args:
        max_file_gb: Refuse a larger text file.
        encoding: That of the text files. By default UTF-8, or a guess that the run names.
    """

    max_file_gb: float = 2.0
    encoding: str | None = None

    def parts(
        self, parse: Callable[[], Mapping[str, Iterable[Listed]]], files: Sequence[Path], *causes: object
    ) -> dict[str, Listing]:
        """Return what `parse` lists, through the cache. It may depend only on the settings and the arguments."""
        texts = [file for file in files if not is_parquet(file)]
        for file in texts:
            check_size(file, self.max_file_gb, "dataset.max_file_gb")
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _CHOOSING}
        contents = [(file, file_digest(file)) for file in files]
        key = digest(code_digest(type(self)), settings, contents, causes, Path.home(), version("chardet"))
        guesses = (text_and_warning(file, self.encoding)[1] for file in texts)
        with self._cache.locked(key):
            entry = self._cache.fetch("questions", key, lambda: _entry(parse(), guesses))
        for warning in unpacked(entry["warnings"]):  # every run names the encoding that it takes
            warn_once(warning)
        return {
            name: Listing(_Files(names, entry[f"text{n}"], entry[f"edges{n}"], self.max_pixels), left_out)
            for n, (name, (names, left_out)) in enumerate(unpacked(entry["index"]).items())
        }

    def reader(self, read: Callable[..., Iterable[Listed]], *arguments: Any) -> Callable[[], Listing]:
        """Return a reader of one subset. Its arguments must name, alone or in lists, every file that it opens."""

        def listing() -> Listing:
            named = (one for given in arguments for one in (given if isinstance(given, list) else [given]))
            files = [path for path in named if isinstance(path, Path) and path.is_file()]
            return self.parts(lambda: {"": read(*arguments)}, files, read.__name__, arguments)[""]

        return listing
