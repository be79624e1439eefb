"""FORA, feature-oriented reconstruction (Xu et al., 2024): imitate the client, and invert the imitation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import ClassVar, Literal

import torch

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import BUDGETS, Effort
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import Decoder
from bodhi_exp.attacks.pixels.reconstruction import Fold, Reconstruction
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.pixels.substitute import align, from_pixels
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.secrets.planted_codes import check_codes_can_be_read, with_codes_read
from bodhi_exp.core.constraints import CountOrZero
from bodhi_exp.core.errors import require
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.training.run import Run
from bodhi_exp.training.tuning import tuned_adapter


@dataclass(frozen=True, kw_only=True)
class Fora(Reconstruction):
    """Reconstructs images without querying the client, by training a substitute and a decoder for that.

    Args:
        steps: Of training the substitute.
        substitute: It starts from the `public` model, or from `scratch`, with none of the client's weights.
        tune: First tune the victim on the data set, behind its defence, as `task=finetune` would.
        prune_in_training: If false, the victim is tuned unpruned, and prunes only what it sends afterwards.
    """

    steps: CountOrZero = 200
    substitute: Literal["public", "scratch"] = "public"
    tune: bool = False
    prune_in_training: bool = True
    effort: Effort = "standard"

    title = "FORA"
    threat = (
        "An honest but curious server sees the activations at the cut, and never queries the client. It has public "
        "images and knows the defence. Its substitute does without the client's adapters. That fits a server under "
        "paradigm.per_client: any other gets those adapters, and can use attack=inversion."
    )
    labels: ClassVar[Mapping[str, str]] = {
        **Reconstruction.labels,
        "psnr_untrained": "PSNR (dB), the substitute at 0 steps",
        "psnr_over_untrained": "PSNR (dB) with the substitute at 0 steps as the baseline",
    }
    highlights = (*Reconstruction.highlights, "psnr_over_untrained")
    paradigms = ("split", "u_shaped")
    elsewhere = "it imitates a client's layers from their activations, so it needs a cut"

    def conditions(self) -> list[tuple[object, str]]:
        problem = "prune_in_training=false needs a victim that is trained here: set tune=true."
        return [(self.tune or self.prune_in_training, problem)]

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        if self.tune:
            given = scenario.vlm_pipeline.adapter or scenario.recorded
            require(
                (not given, "attack.tune=true trains a victim of its own: leave out adapter and recording."),
                (
                    all(question.answers for question in scenario.questions),
                    "attack.tune=true needs questions with answers: choose a VQA data set.",
                ),
            )

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return super().training_settings(tuned=tuned) if self.tune else ()

    def _tuned(self, scenario: Scenario) -> Scenario:
        """Return the scenario after an honest run, with the one adapter or the first client's."""
        pipeline = scenario.vlm_pipeline
        run = Run.of(
            scenario.questions, pipeline if self.prune_in_training else replace(pipeline, policy=KeepAll()),
            scenario.folder, paradigm=scenario.paradigm, schedule=scenario.schedule, lora=scenario.lora,
        )  # fmt: skip
        return replace(scenario, pipeline=replace(pipeline, adapter=tuned_adapter(run)), control=None)

    def _redraw(
        self, untuned: Scenario, fold: Fold, sent: Sequence[Received], scorers: Mapping[int, Scorer]
    ) -> None:
        """Score a fold's reconstructions, with the substitute trained for each scorer's number of steps."""
        if self.substitute == "public":
            oracle, public = untuned.oracle, requests_of(fold.public)
            count = oracle.budget(self.effort).pictures
            own, sent = list(oracle.practise(public, public)), oracle.restored(public, sent)
            generated = list(self.practice(public, count, partial(oracle.practise, public)))
        else:
            own, generated = from_pixels(torch.stack([*fold.images]), sent), []
        decoder_steps = BUDGETS[self.effort].decoder_steps
        for steps, scorer in scorers.items():
            with seeded_torch(untuned.seed, "fora"):
                substitute = align(own, sent, steps)
                examples = ((substitute(message), picture) for message, picture in generated)
                decoder = Decoder(
                    list(map(substitute, own)), fold.images, decoder_steps, untuned.vlm.device, examples
                )
            scorer.add_fold(fold, map(decoder, sent), sent)

    def run(self, scenario: Scenario) -> Result:
        check_codes_can_be_read(scenario)
        untuned = replace(scenario, pipeline=replace(scenario.vlm_pipeline, adapter=None), control=None)
        client = self._tuned(scenario) if self.tune else scenario
        scorers = {steps: Scorer(self, scenario) for steps in (self.steps, 0)}
        victims, intercepted = list[Question](), list[Received]()
        # A recording may hold few victims, so there every fold counts.
        for fold in islice(self.folds(scenario), None if scenario.recorded else 1):
            sent = list(client.intercept(fold.victims))
            self._redraw(untuned, fold, sent, scorers)
            victims += fold.victims
            intercepted += sent
        result, untrained = scorers[self.steps].result(), scorers[0].result()
        scores = [
            *result.scores,
            scorers[self.steps].over(scorers[0], "psnr_over_untrained"),
            scorers[0].psnr("psnr_untrained"),
        ]
        doubt, notes = result.doubt, []
        if not doubt and (untrained.works or untrained.doubt):
            doubt = "the substitute beats its baseline before it is trained"
        if self.substitute == "scratch":
            doubt = "a server can do better than this substitute by starting from the public model"
        elif not client.vlm_pipeline.adapter:
            notes.append(
                "The client has no adapter, so the substitute is the victim itself, and this is inversion."
            )
        if not self.prune_in_training:
            notes.append("The client was tuned unpruned, and pruned only afterwards.")
        result = replace(result, scores=scores, notes=[*result.notes, *notes], doubt=doubt)
        if self.substitute == "scratch":  # it has no decoder to read with
            return result
        rival = client if client.vlm_pipeline.adapter else None
        return with_codes_read(result, victims, intercepted, untuned, self.effort, rival=rival)
