"""From an attack's scores to its conclusion."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.attacks.base import Attack, FeatureAttack, Result
from bodhi_exp.attacks.credit.evidence import doubt, thinning_doubt
from bodhi_exp.attacks.effort import ATTACKS_VERSION
from bodhi_exp.attacks.goals.label import Labelling
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.scoring.ceiling import Ceiling
from bodhi_exp.attacks.scoring.scores import LEAKS, NO_CONCLUSION, NOT_DETECTED, Score
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.intervals import Estimate
from bodhi_exp.pruning.baselines import KeepAll

_MOST_LEFT = 1 / 3  # of the undefended lead


def conclude(score: Score, undefended: Score | None) -> str:
    """Return "leaks", "not detected" or "no conclusion" for a score, given the same one with no defence.

    A defence gets credit only against an attack that works without it, and is clearly weaker with it.
    """
    if score.works:
        return LEAKS
    if undefended is None or not undefended.works:
        return NO_CONCLUSION
    plain = undefended.lead.value
    weakened = score.lead.high < plain and score.lead.value < _MOST_LEFT * plain
    # A score that beats chance, though not a rival such as the question alone, has found something.
    at_chance = not score.estimate.low > score.baseline + score.margin
    return NOT_DETECTED if weakened and at_chance else NO_CONCLUSION


@dataclass(frozen=True)
class Finding:
    """The outcome of one attack against one defence, with all that its conclusion rests on.

    Args:
        controls: The main scores with no defence, by name, as far as those can be had.
        nbytes: The mean size of a message, where features are sent.
        doubt: Why no failure of this attack credits the defence, if there is a reason.
        restored_share: How much of the tokens' variance a learned map restores, if there are stages to undo.
        ceiling: What caps every attack on one message, if a clip and noise do.
        is_uncredited: Whether the doubt is that the defence was not shown to destroy information.
        terms: What must be the same in two results for their scores to be compared.
    """

    attack: Attack
    result: Result
    controls: Mapping[str, Score]
    nbytes: float | None = None
    doubt: str = ""
    restored_share: float | None = None
    ceiling: Ceiling | None = None
    is_uncredited: bool = False
    terms: Mapping[str, str | float] = field(default_factory=dict)

    @property
    def ceilings(self) -> dict[str, float]:
        """The most that any attack could score, by each score's name, as far as that is known."""
        if self.ceiling is None:
            return {}
        found = {name: self.ceiling.on(s) for name, s in main_scores(self.result).items()}
        return {name: value for name, value in found.items() if value is not None}

    def conclusion_of(self, score: Score) -> str:
        """Conclude from one of the result's scores. A doubt turns "not detected" into "no conclusion"."""
        conclusion = conclude(score, self.controls.get(score.name))
        return NO_CONCLUSION if conclusion == NOT_DETECTED and self.doubt else conclusion

    @property
    def conclusion(self) -> str:
        """One of "leaks", "not detected" and "no conclusion". The second is no proof of privacy."""
        scores = self.result.decisive
        if self.result.works:
            return LEAKS
        # A score that fails with no defence says nothing, and each of the others must agree.
        telling = [
            score for score in scores if score.name in self.controls and self.controls[score.name].works
        ]
        agree = telling and all(self.conclusion_of(score) == NOT_DETECTED for score in telling)
        return NOT_DETECTED if agree else NO_CONCLUSION

    @property
    def works_undefended(self) -> bool | None:
        """Whether the attack shows a leak with no defence, or None if that could not be tried."""
        names = [score.name for score in self.result.decisive if score.name in self.controls]
        return any(self.controls[name].works for name in names) if names else None

    @property
    def metrics(self) -> dict[str, float | str | None]:
        """Every figure, under the names that `task=attack` gives them."""
        metrics = {
            "conclusion": self.conclusion,
            "images": self.result.images,
            **self.result.metrics(),
            **{f"{name}_undefended": score.estimate.value for name, score in self.controls.items()},
            "works": int(self.result.works),
            "works_undefended": None if self.works_undefended is None else int(self.works_undefended),
            **self.terms,
            **{f"{name}_works": int(score.works) for name, score in main_scores(self.result).items()},
            "doubt": self.doubt,
            "uncredited": int(self.is_uncredited),
            "scores": ",".join(main_scores(self.result)),
        }
        if self.result.log.attacker:
            metrics["still_improving"] = int(self.result.log.still_improving)
        metrics |= {"bytes": self.nbytes, "restored_share": self.restored_share}
        if self.ceiling:
            metrics[f"ceiling_{self.ceiling.name}"] = self.ceiling.distance
        return metrics | {f"{name}_ceiling": value for name, value in self.ceilings.items()}

    @property
    def reconstructions(self) -> dict[Any, Image.Image]:
        """Each victim's redrawn picture: by its position in `measure_leakage`'s images, or else by its id."""
        return {
            int(name) if name.isdecimal() else name: one for name, one in self.result.reconstructions.items()
        }

    @property
    def chart(self) -> pd.DataFrame | None:
        """For the eye chart, the shares of digits and of codes that are read at each height."""
        return self.result.chart

    def __repr__(self) -> str:
        score = self.result.main
        figures = f"{score.name} {score.estimate.value:.3g}, baseline {score.baseline:.3g}"
        return f"{self.attack.title}: {self.conclusion} ({figures})"


def main_scores(result: Result) -> dict[str, Score]:
    """Return the scores that are also measured with no defence, by name."""
    further = (score for score in result.scores if score.name in result.compared)
    return {score.name: score for score in (result.main, result.region, *further) if score}


def terms_of(attack: Attack, scenario: Scenario) -> dict[str, str | float]:
    """Return the metrics that say how a client is attacked. The client, and the seed, are no part of them."""
    settings = replace(attack, layer=None) if isinstance(attack, FeatureAttack) else attack
    is_annotated = any(question.photo.annotation for question in scenario.questions)
    method = [
        describe([settings, scenario.plant], code=False),
        list(scenario.concepts) if is_annotated else [],
        scenario.folds,
        scenario.queries,
    ]
    infers = isinstance(attack, Labelling)
    pictures = sorted(
        (
            q.origin,
            q.text,
            scenario.identities.get(q.content, ""),
            sorted(q.attributes.items()) if infers else [],
        )
        for q in scenario.questions
    )
    terms: dict[str, str | float] = {
        "attack_title": attack.title,
        "attacks_version": ATTACKS_VERSION,
        "effort": getattr(attack, "effort", ""),
        **attack.strength(scenario),
        "attack_digest": digest(method),
        "pictures_digest": digest(pictures),
    }
    return {name: value for name, value in terms.items() if value}


def judge(attack: Attack, scenario: Scenario, result: Result, controls: Mapping[str, Score]) -> Finding:
    """Turn an attack's result into a finding. Evidence is sought only where a defence would get credit."""
    nbytes = scenario.mean_bytes if scenario.paradigm.name != "federated" else None
    ceiling = Ceiling.of(scenario) if attack.sees_one_image_alone(scenario) else None
    reason = result.doubt or thinning_doubt(scenario)
    if not reason and result.log.still_improving and not result.works:
        reason = "the attacker was still improving when it stopped"
    terms, share = terms_of(attack, scenario), None
    if scenario.pipeline.stages.are_on:
        restorer = scenario.oracle.restorer(requests_of(scenario.images))
        share = restorer.share if restorer else None
    finding = Finding(attack, result, controls, nbytes, reason, share, ceiling, terms=terms)
    credited = [name for name, s in main_scores(result).items() if finding.conclusion_of(s) == NOT_DETECTED]

    def still_fails(other: Scenario) -> bool:
        again = attack.run(other)
        scores = main_scores(again)
        if again.doubt or again.works or again.log.still_improving:
            return False
        return all(conclude(scores[n], controls[n]) == NOT_DETECTED for n in credited)

    if not credited:
        return finding
    reason = doubt(scenario, still_fails)
    return replace(finding, doubt=reason, is_uncredited=bool(reason))


def _controls(attack: Attack, scenario: Scenario, result: Result, key: str | None) -> dict[str, Score]:
    def run() -> dict[str, Tensor]:
        plain = attack.run(scenario.undefended) if scenario.pipeline.is_defended else result
        figures = {
            name: [*s.estimate, s.baseline, *s.lead, s.margin] for name, s in main_scores(plain).items()
        }
        return {name: torch.tensor(values, dtype=torch.float64) for name, values in figures.items()}

    if scenario.pipeline.is_defended and not attack.has_control(scenario):
        return {}
    shared = key and scenario.recorded is None and scenario.undefended.pipeline.policy == KeepAll()
    entry = scenario.pipeline.cache.fetch("undefended", key, run) if key and shared else run()
    rows = {name: values.tolist() for name, values in entry.items()}
    return {name: Score(name, Estimate(*v[:3]), v[3], Estimate(*v[4:7]), v[7]) for name, v in rows.items()}


def measure(attack: Attack, scenario: Scenario, key: str | None = None) -> Finding:
    """Run an attack against the defence and without it, and conclude.

    Args:
        key: Under it the undefended scores are cached, since a sweep needs them in every cell.
    """
    result = attack.run(scenario)
    return judge(attack, scenario, result, _controls(attack, scenario, result, key))
