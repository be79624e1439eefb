"""Several data sets as one, as the paper trains its predictor."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import digest
from bodhi_exp.data.vqa.base import Purpose, Question, by_image
from bodhi_exp.data.vqa.source import VqaSource


@dataclass(frozen=True, kw_only=True)
class Mixed:
    """Several VQA data sets that are used as one.

    Each part keeps its own settings and scoring. An image that two parts share stays on one side.
    """

    parts: Mapping[str, VqaSource]

    def __post_init__(self) -> None:
        example = "+dataset@dataset.parts.a=vqav2 dataset.parts.a.root=DIR"
        are_vqa = self.parts and all(isinstance(part, VqaSource) for part in self.parts.values())
        require((are_vqa, f"dataset.parts must hold VQA data sets: add each like {example}."))

    def keep_in(self, cache: Cache) -> None:
        """Keep each part's parsed questions and its images' digests for later runs."""
        for part in self.parts.values():
            part.keep_in(cache)

    def questions(self, purpose: Purpose = "all") -> list[Question]:
        """Return all parts' questions, image by image, with the part's name before each id and kind."""
        # One data set's official test images can be another's training images, as with VQAv2 and GQA.
        official = [part for part in self.parts.values() if purpose == "train" and part.is_official]
        held = {question.content for part in official for question in part.questions("test")}
        named = []
        for name, part in self.parts.items():
            for q in part.questions(purpose):
                if q.content not in held:
                    attributes = {**q.attributes, "dataset": name}
                    named.append(
                        replace(q, id=f"{name}/{q.id}", kind=f"{name}/{q.kind}", attributes=attributes)
                    )
        return [question for group in by_image(named) for question in group]

    def counts(self, purpose: Purpose = "all") -> dict[str, int]:
        """Return the sums of what the parts skipped or left out."""
        totals: Counter[str] = Counter()
        for part in self.parts.values():
            totals.update(part.counts(purpose))
        return dict(totals)

    def fingerprint(self) -> str:
        """Return a digest of every part's name and questions."""
        return digest({name: part.fingerprint() for name, part in self.parts.items()})
