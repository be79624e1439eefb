"""FSHA, feature-space hijacking (Pasquini et al., 2021): a server trains the client to be easy to invert."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import Budget, Effort
from bodhi_exp.attacks.pixels.decoder import Decoder, held_out
from bodhi_exp.attacks.pixels.reconstruction import Fold, Reconstruction
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.pixels.steering import VICTIM, Pilot, hijack
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.secrets.planted_codes import check_codes_can_be_read, with_codes_read
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.constraints import Count, Positive
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.training.channel import SERVER
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.learner import Learner
from bodhi_exp.vlm.adapters import assign
from bodhi_exp.vlm.layers import with_only


def _after_training(scenario: Scenario, party: VlmPipeline) -> Scenario:
    """Return the scenario whose client has a party's model and stages as they now stand."""
    party.vlm.model.eval()
    trained = replace(party, adapter=None, policy=scenario.vlm_pipeline.policy)
    assign(trained.links.trainable(), party.links.trainable())
    return replace(scenario, pipeline=trained, control=None)


@dataclass(frozen=True, kw_only=True)
class Fsha(Reconstruction):
    """Steers a client while it trains on one fold's victims, and then decodes what it sends of them.

    The client is steered toward the pilot: the server's own copy of its layers, trained to be easy to decode.

    Args:
        steps: The victim's micro-batches, at `schedule`'s batch size and learning rate.
        pilot_steps, pilot_rate: How the pilot trains beforehand. None is as many steps as the victim's.
        prune_in_training: If false, the client is steered unpruned, and prunes only what it sends afterwards.
    """

    steps: Count = 300
    pilot_steps: Count | None = None
    pilot_rate: Positive = 3e-4
    prune_in_training: bool = True
    effort: Effort = "standard"

    title = "FSHA"
    threat = (
        "A malicious server sees the activations at the cut, and chooses the gradients that it returns. It has public "
        "images and the model from which the client starts, and knows the defence. It also gets the client's adapters "
        "after each round, unless paradigm.per_client is set. It can steer only those: the vision encoder and the "
        "pruner are frozen."
    )
    labels: ClassVar[Mapping[str, str]] = {
        **Reconstruction.labels,
        "psnr_over_passive": "PSNR (dB) with passive inversion as the baseline",
        "psnr_passive": "PSNR (dB), passive inversion of a client that was not steered",
        "psnr_unsteered": "PSNR (dB), the same decoder on a client that was not steered",
        "psnr_pilot": "PSNR (dB), had the client become the pilot",
        "psnr_pilot_over_passive": "PSNR (dB), had the client become the pilot, beside passive inversion",
    }
    highlights = (*Reconstruction.highlights, "psnr_over_passive")
    paradigms = ("split", "u_shaped")
    elsewhere = "it steers a client through the gradients at a cut, and here no gradient comes back"
    reads_recordings = False

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        optimiser = (
            f"schedule.{name}" for name in ("batch_size", "learning_rate", "warmup", "clip", "weight_decay")
        )
        return *optimiser, "paradigm.exact", "paradigm.per_client", "lora.dropout" if tuned else "lora"

    def _steer(self, scenario: Scenario, fold: Fold) -> tuple[Scenario, Scenario]:
        """Train the pilot, and then the client under a hijacking server. Return the scenario with each."""
        pipeline = scenario.vlm_pipeline
        if not self.prune_in_training:
            pipeline = replace(pipeline, policy=KeepAll())
        alone = replace(scenario.paradigm, clients=1)
        schedule = replace(scenario.schedule, rounds=1, steps=self.steps, accumulation=1)
        plan = replace(scenario, pipeline=pipeline, paradigm=alone, schedule=schedule).plan()
        pipeline.fit()  # on the whole model, of which each party then gets a part
        vlm = pipeline.vlm
        client = Client(plan, VICTIM, fold.victims, vlm.device)
        copy = with_only(vlm, plan.layout.front, vlm.device, front=True, head=False)
        learner = Learner(
            copy, plan.lora.config(vlm.name), plan.schedule, plan.seed, frozen_a=plan.paradigm.exact
        )
        if pipeline.adapter:
            for party in (client.learner, learner):
                pipeline.adapter.fill(party.adapters, whole=False)
        # A decoder makes its choices on its first images, so the pilot must not have learned those.
        pilot, apart = Pilot(learner, replace(pipeline, encoder=copy)), held_out(len(fold.public))
        pilot.pretrain(
            fold.public[apart:], fold.images[apart:], self.pilot_steps or self.steps, self.pilot_rate
        )
        wanted = pilot.examples(fold.public)
        run_in_process(
            {
                VICTIM: lambda channel: client.train_round(channel, 0),
                SERVER: lambda channel: hijack(channel, pilot.pipeline, wanted, plan),
            }
        )
        return _after_training(scenario, pilot.pipeline), _after_training(scenario, client.pipeline)

    def _decoded(self, fold: Fold, budget: Budget, attacker: Scenario, *clients: Scenario) -> list[Scorer]:
        """Train a decoder on the attacker's copy of the client, and score it on what each client sends."""
        oracle, public = attacker.oracle, requests_of(fold.public)
        own = list(oracle.practise(public, public))
        generated = self.practice(public, budget.pictures, partial(oracle.practise, public))
        decoder, scorers = Decoder(own, fold.images, budget.decoder_steps, attacker.vlm.device, generated), []
        for client in clients:
            sent = oracle.restored(public, client.intercept(fold.victims))
            scorers.append(Scorer(self, client))
            scorers[-1].add_fold(fold, map(decoder, sent), sent)
        return scorers

    def run(self, scenario: Scenario) -> Result:
        check_codes_can_be_read(scenario)
        fold, budget = next(self.folds(scenario)), scenario.oracle.budget(self.effort)
        with seeded_torch(scenario.seed, "fsha"):
            piloted, after = self._steer(scenario, fold)
        (passive,) = self._decoded(fold, budget, scenario, scenario)
        if scenario.paradigm.averages:
            # The server gets the steered adapters, and can run the client itself.
            (pilot,) = self._decoded(fold, budget, piloted, piloted)
            steered, unsteered = self._decoded(fold, budget, after, after, scenario)
        else:
            steered, unsteered, pilot = self._decoded(fold, budget, piloted, after, scenario, piloted)
        result, rivals = steered.result(), (passive.result(), pilot.result())
        scores = [
            *result.scores,
            steered.over(passive, "psnr_over_passive"),
            passive.psnr("psnr_passive"),
            unsteered.psnr("psnr_unsteered"),
            pilot.psnr("psnr_pilot"),
            pilot.over(passive, "psnr_pilot_over_passive"),
        ]
        doubt, notes = result.doubt, list(result.notes)
        if not doubt and any(rival.works or rival.doubt for rival in rivals):
            doubt = "passive inversion, or steering that reached the pilot, beats its baseline"
        if not self.prune_in_training:
            notes.append("The client was steered unpruned, and pruned only afterwards.")
        result = replace(result, scores=scores, notes=notes, doubt=doubt)
        copy = after if scenario.paradigm.averages else piloted
        sent = after.intercept(fold.victims)
        return with_codes_read(result, fold.victims, sent, scenario, self.effort, client=copy, rival=scenario)
