"""The paper's distance between mixtures (BAS), uncalibrated, for comparison with our EMPA."""

from dataclasses import dataclass

import numpy as np

from bodhi_exp.assessors.base import Assessment, Evidence
from bodhi_exp.assessors.common_space import CommonSpace
from bodhi_exp.assessors.empa import matched_parameters
from bodhi_exp.core.constraints import Checked, Count
from bodhi_exp.mixture.em import Em


@dataclass(frozen=True, kw_only=True)
class PaperBas(Checked):
    """The distance between mixtures exactly as the paper gives it (Eq. 8 and 9).

    It fits the raw features from separate starts, matches no components and has no p-value.
    """

    components: Count = 4

    def assess(self, evidence: Evidence) -> Assessment:
        """Return the distances between all parameters (`bas`) and between weights (`bias`), by layer."""
        em, layers = Em(self.components), {}
        for name, layer in evidence.layers.items():
            if len(layer.clean) < self.components:
                continue
            raw = CommonSpace(layer.clean.shape[1], None, evidence.seed)
            anchor = evidence.once(
                (self, name),
                lambda: em.fit(evidence.reference.vectors(name, raw, 1), seed=evidence.seed + 1),  # noqa: B023
            )
            fit = em.fit(layer.observed[None], seed=evidence.seed)
            (psi, weights), (anchor_psi, anchor_weights) = (
                matched_parameters(m, None) for m in (fit, anchor)
            )
            layers[name] = {
                "bas": float((psi - anchor_psi).norm()),
                "bias": float((weights - anchor_weights).norm()),
            }
        means = {
            key: float(np.mean([row[key] for row in layers.values()])) for key in ("bas", "bias") if layers
        }
        return Assessment(means, layers)
