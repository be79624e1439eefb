"""How often each attack's 95% intervals hold the truth when there is nothing to find."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from benchmarks.common import Row
from benchmarks.defences import overwhelming_noise
from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.membership import membership_scores
from bodhi_exp.attacks.probing.utility import probe
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import classification
from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.intervals import binomial_interval
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import NEUTRAL, Question

IMAGES, TRIALS = 40, 1000


@dataclass(frozen=True)
class Unrelated:
    """An encoder whose tokens have nothing to do with the image."""

    seed: int
    width: int
    title, device = "noise", torch.device("cpu")

    def encoded(self, picture, cache):
        values = stream(self.seed, picture.content).standard_normal((4, self.width), dtype=np.float32)
        return EncodedImage.of(torch.from_numpy(values), (2, 2))


def null_scenario(seed: int) -> Scenario:
    """Trials differ in their images, and take turns at the folds, the features' width and having a defence."""
    questions, rng = [], stream(seed, "images")
    for number in range(IMAGES):
        picture = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((16, 16))
        picture.save(file := io.BytesIO(), "PNG")
        photo = Photo(str(number), file.getvalue())
        questions.append(Question(photo.name, photo, NEUTRAL, (), attributes={"label": str(number % 2)}))
    stages = Stages(overwhelming_noise) if seed % 5 == 0 else Stages()
    pipeline = Pipeline(Unrelated(seed, (2, 32)[seed % 2]), stages=stages, seed=seed)
    return Scenario(pipeline, questions, folds=(2, 2, 5)[seed % 3])


def trial(
    seed: int, attacks=("attribute", "reidentify", "identity", "inversion", "membership", "probe")
) -> dict[str, bool]:
    """Return, for each interval, whether it holds the baseline."""
    scenario, rng, covered = null_scenario(seed), stream(seed, "losses"), {}

    def losses():  # three questions about each image, which have most of their loss in common
        return np.repeat(rng.exponential(size=IMAGES), 3) + 0.1 * rng.exponential(size=3 * IMAGES)

    images = np.repeat(np.arange(IMAGES), 3)
    people = {image.content: str(number % 8) for number, image in enumerate(scenario.images)}
    runs = {
        "attribute": lambda: Attribute().run(scenario).scores[:3],
        "reidentify": lambda: Reidentify().run(scenario).scores,
        "identity": lambda: Identity().run(replace(scenario, identities=people)).scores,
        "inversion": lambda: Inversion(side=8).run(scenario).scores,
        "membership": lambda: classification(
            images % 2, membership_scores(losses(), losses()), images, seed=seed
        ),
    }
    for name in runs.keys() & set(attacks):
        covered |= {f"{name}: {score.name}": score.lead.low <= 0 <= score.lead.high for score in runs[name]()}
    if "probe" in attacks:
        accuracy = probe(scenario, "label").accuracy
        covered["linear probe: accuracy"] = accuracy.low <= 0.5 <= accuracy.high
    return covered


def measure(trials: int = TRIALS) -> Iterator[Row]:
    counts: Counter[str] = Counter()
    for seed in range(trials):
        counts.update({name: int(held) for name, held in trial(seed).items()})
    for name, held in sorted(counts.items()):
        low, high = binomial_interval(held, trials)
        yield Row(f"Coverage under the null, {name}", held / trials, 0.93, True, f"{low:.3f} to {high:.3f}")
