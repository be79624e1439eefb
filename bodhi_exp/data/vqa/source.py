"""The base of the VQA data sets: choosing subsets, splitting by image, and leaving out what is unreadable."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Checked, Count
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import warn
from bodhi_exp.data.images import MAX_PIXELS, UnreadableImageError
from bodhi_exp.data.photos import SharedScale, ValueRange, require_deep
from bodhi_exp.data.vqa.base import Purpose, Question
from bodhi_exp.data.vqa.content import Contents, split_of
from bodhi_exp.data.vqa.stems import spelled_out

Division = Annotated[
    Literal["auto", "official", "train", "test", "all"],
    Field(
        description="be auto, official, train, test or all. An official part is chosen with dataset.subset"
    ),
]
Listed = Question | str  # text stands for a question that is left out, and names the count that it adds to


@dataclass(frozen=True)
class Listing:
    """The questions of one subset by the name of their image's file, and how many were left out."""

    files: Mapping[str, Sequence[Question]]
    left_out: Mapping[str, int]

    @classmethod
    def of(cls, listed: "Iterable[Listed] | Listing") -> "Listing":
        """Group questions, unless they are grouped already."""
        if isinstance(listed, Listing):
            return listed
        files, left_out = defaultdict(list), Counter[str]()
        for item in listed:
            if isinstance(item, Question) and item.answers:
                files[item.photo.name].append(item)
            else:
                left_out[item if isinstance(item, str) else "questions_without_answer"] += 1
        return cls(dict(files), left_out)


Subsets = Mapping[str, Callable[[], Iterable[Listed] | Listing]]


def _facts(question: Question) -> dict[str, object]:
    """Return every field as plain values. Even a kind or an attribute can decide a result."""
    photo = question.photo
    return vars(question) | {
        "photo": [photo.name, question.content, repr(photo.annotation and photo.annotation.regions)],
        "answers": [*map(spelled_out, question.answers)],
        "attributes": dict(question.attributes),
    }


@dataclass(frozen=True)
class _Choice:
    """Some subsets, and a side of our own division. `apart` leaves out the official test part's images."""

    subsets: tuple[str, ...]
    side: str = "all"
    apart: bool = False


@dataclass(frozen=True)
class _Selection:
    questions: list[Question]
    skipped: int
    shared: int


@dataclass(frozen=True, kw_only=True)
class VqaSource(Checked, ABC):
    """A VQA data set. A subclass lists its subsets; this class selects and checks their images.

    Args:
        subset: An official part, such as "val2014". By default, all those that have answers.
        split: Our own division by image content, 80% to 20%. "auto" trains on the one and tests on the
            other, and "official" on the official parts. Both take all of a `subset` that was named.
        limit: Use at most this many images.
        skip_unreadable: Skip and count missing or damaged images in place of stopping.
        value_range: As for a `PhotoSource`.
    """

    subset: str | None = None
    split: Division = "auto"
    limit: Count | None = None
    skip_unreadable: bool = False
    max_pixels: Count = MAX_PIXELS
    value_range: ValueRange = None

    subsets_share_images: ClassVar[bool] = False
    # The names of the official parts. The first that is present serves.
    train_names: ClassVar[Sequence[str]] = ("train", "training")
    test_names: ClassVar[Sequence[str]] = ("test", "testing", "validation", "validate", "valid", "val")

    @abstractmethod
    def subsets(self) -> Subsets:
        """Return a reader for each official part that is present."""

    def completed(self, questions: list[Question]) -> list[Question]:
        """Return one image's questions, with what is looked up only for the images that a run reaches."""
        return questions

    def caveats(self, questions: Sequence[Question]) -> list[str]:
        """Return what a user of these questions should be warned of."""
        return []

    def keep_in(self, cache: Cache) -> None:
        """Keep the parsed questions and the images' digests for later runs."""
        vars(self)["_cache"] = cache

    @cached_property
    def _cache(self) -> Cache:
        return Cache()

    @property
    def spellings(self) -> Sequence[str]:
        """The names that `subset` may have in some release, its own first."""
        return [self.subset] if self.subset else []

    @property
    def is_official(self) -> bool:
        """Whether tests use the data set's official test part, and not our own division."""
        return self.split == "official" and self.subset is None and self._part(self.test_names) is not None

    def questions(self, purpose: Purpose = "all") -> list[Question]:
        """Return the questions, image by image. `purpose` is the split to take if the user chose none."""
        selection = self._selection(purpose)
        for message in [*self._warnings(purpose), *self.caveats(selection.questions)]:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        return selection.questions

    def counts(self, purpose: Purpose = "all") -> dict[str, int]:
        """Return what was skipped or left out, and how many images are in other official subsets too."""
        selection, choice = self._selection(purpose), self._choice(purpose)
        counts = {"images_skipped": selection.skipped, **self._left_out(choice)}
        if (self.subset is not None or self.is_official) and self.subsets_share_images:
            elsewhere = self._images([name for name in self._subsets if name not in choice.subsets])
            counts["images_in_other_subsets"] = len({q.content for q in selection.questions} & elsewhere)
        return counts

    def fingerprint(self) -> str:
        """Return a digest of the chosen questions, with their images, answers, kinds and attributes."""
        # "auto" may come to mean either side, and with a limit neither is a part of "all".
        is_whole = self.limit is None and not self.is_official
        sides: Sequence[Purpose] = ("all",) if is_whole else ("train", "test")
        return digest([_facts(question) for side in sides for question in self._select(side).questions])

    @cached_property
    def _subsets(self) -> Subsets:
        return self.subsets()

    @cached_property
    def _listings(self) -> dict[str, Listing]:
        return {}

    @cached_property
    def _selections(self) -> dict[_Choice, _Selection]:
        return {}

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    @cached_property
    def _contents(self) -> Contents:
        return Contents(self._cache)

    def _listing(self, name: str) -> Listing:
        if name not in self._listings:
            self._listings[name] = Listing.of(self._subsets[name]())
        return self._listings[name]

    def _left_out(self, choice: _Choice) -> Counter[str]:
        return sum((Counter(self._listing(name).left_out) for name in choice.subsets), Counter[str]())

    def _part(self, names: Sequence[str]) -> str | None:
        """Return the first of these subsets that is present and has answers."""
        return next((name for name in names if name in self._subsets and self._listing(name).files), None)

    def _choice(self, purpose: Purpose) -> _Choice:
        automatic = self.split in ("auto", "official")
        if self.subset is not None:
            name = next((name for name in self.spellings if name in self._subsets), self.subset)
            require(one_of("dataset.subset", name, self._subsets))
            return _Choice((name,), "all" if automatic else self.split)
        if self.is_official:
            part = self._part(self.train_names if purpose == "train" else self.test_names)
            if part:
                return _Choice((part,), apart=purpose == "train")
        return _Choice(tuple(self._subsets), purpose if automatic else self.split)

    def _warnings(self, purpose: Purpose) -> Iterator[str]:
        choice, shared = self._choice(purpose), self._select(purpose).shared
        for name, count in self._left_out(choice).items():
            yield f"{name.replace('_', ' ').capitalize()} are left out: {count:,}."
        if shared:
            yield f"{shared:,} official training images are in the test part too, and are left out of training."
        if self.subset is not None or choice.apart or (self.is_official and purpose != "train"):
            return
        train, test = (self._part(names) for names in (self.train_names, self.test_names))
        if self.split == "official":
            lacking, names = ("training", self.train_names) if test else ("test", self.test_names)
            yield f"The data set has no official {lacking} part ({names[0]}), so our own split stands in for it."
        remedy = " Set dataset.split=official for figures that you compare." if train and test else ""
        if purpose == "train" and test:
            yield f"The training questions are drawn from a pool with the official test part, {test}.{remedy}"
        if purpose != "train" and train:
            seen = "which published models may have been trained on"
            yield f"The questions are drawn from a pool with the official training part, {train}, {seen}.{remedy}"

    def _groups(self, subsets: Sequence[str]) -> Iterator[list[Question]]:
        listed = [self._listing(name).files for name in subsets]
        for name in dict.fromkeys(name for files in listed for name in files):
            yield self.completed([question for files in listed for question in files.get(name, ())])

    @cached_property
    def _scaled(self) -> SharedScale:
        return SharedScale(
            lambda: [group[0].photo for group in self._groups(list(self._subsets))], self.value_range
        )

    def _readable(self, subsets: Sequence[str]) -> Iterator[list[Question]]:
        """Yield the questions about each file, or an empty list for a file that is skipped."""
        for group in self._groups(subsets):
            try:
                group[0].photo.check_header()
                photo = self._scaled(group[0].photo)
                if photo.scale:
                    group[:] = [replace(question, photo=photo) for question in group]
                self._contents.learn(group[0].photo)
            except UnreadableImageError:
                if not self.skip_unreadable:
                    raise
                group.clear()
            yield group

    def _images(self, subsets: Sequence[str]) -> set[str]:
        images = {group[0].content for group in self._readable(subsets) if group}
        self._contents.save()
        return images

    def _held_out(self) -> set[str]:
        """Parts that are meant to be disjoint may still hold a copy, which matters only if it is tested on."""
        if self.subsets_share_images:
            return self._images(self._choice("test").subsets)
        return {question.content for question in self._select("test").questions}

    def _select(self, purpose: Purpose) -> _Selection:
        choice = self._choice(purpose)
        if choice not in self._selections:
            images: dict[str, list[Question]] = defaultdict(list)
            held = self._held_out() if choice.apart else set()
            shared, skipped = set(), 0
            for group in self._readable(choice.subsets):
                if not group:
                    skipped += 1
                elif (content := group[0].content) in held:
                    shared.add(content)
                elif choice.side in ("all", split_of(content)):
                    images[content] += group
                if len(images) == self.limit:
                    break
            self._contents.save()
            questions = [question for group in images.values() for question in group]
            self._selections[choice] = _Selection(questions, skipped, len(shared))
        return self._selections[choice]

    def _selection(self, purpose: Purpose) -> _Selection:
        problem = "The data set has no question with an answer: check dataset.root and dataset.subset."
        require((any(self._listing(name).files for name in self._choice(purpose).subsets), problem))
        selection = self._select(purpose)
        problem = "No readable image falls in this split: add images, or set dataset.split=all."
        if selection.shared:
            problem = "Every official training image is in the test part too: set dataset.split=auto."
        require((selection.questions, problem))
        require_deep(self.value_range, (question.photo for question in selection.questions))
        return selection
