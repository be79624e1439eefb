"""Re-identification: which picture of a gallery was sent?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.gallery.matcher import Matcher
from bodhi_exp.attacks.goals.gallery import GalleryAttack
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.view import AttackerView


@dataclass(frozen=True, kw_only=True)
class _KeptCells(GalleryAttack):
    """Goes by which cells were kept, and by nothing else."""

    def guess(self, view: AttackerView) -> Iterator[Tensor]:
        return map(Matcher.of(view).by_mask, view.intercepted)


@dataclass(frozen=True, kw_only=True)
class Reidentify(GalleryAttack):
    """Finds which picture was sent, by matching its message against the candidates' by many rules."""

    title = "Re-identification"
    threat = (
        "The attacker sees the features that are sent, and has the client and a gallery of candidates, each cropped "
        "differently from what the victim saw. It runs the gallery with and without the defence, learns to undo the "
        "defence, and combines its rules of matching on public images."
    )

    def guess(self, view: AttackerView) -> Iterator[Tensor]:
        return map(Matcher.of(view), view.intercepted)

    def run(self, scenario: Scenario) -> Result:
        result = super().run(scenario)
        if result.region is None:
            return result
        rival = _KeptCells(crop=self.crop, gallery=self.gallery)
        by_mask = rival._top1("top1_region_mask_only", scenario, regions=True)
        assert by_mask
        return replace(result, scores=[*result.scores, by_mask])
