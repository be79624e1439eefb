"""What a Python caller gives to be attacked: an encoder, pictures, and facts about them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.effort import ATTACKS_VERSION, Effort
from bodhi_exp.attacks.goals.label import Labelling
from bodhi_exp.attacks.probing.agreement import Agreement, Rule
from bodhi_exp.attacks.room import check_room
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.base import Backbone
from bodhi_exp.backbones.encoder import frame_of
from bodhi_exp.backbones.onnx_file import Onnx
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.client.named import parts_for
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Size
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import USUAL_SIDE, as_grid
from bodhi_exp.core.progress import warn
from bodhi_exp.data.given import given_classes, given_photos
from bodhi_exp.data.photos import scale_metrics
from bodhi_exp.data.vqa.base import Question

_UNPAIRED = (
    "No attack works on the stored features, even with no defence. Are they in another order than the images? A "
    "folder's pictures are sorted by their paths. Features in a folder or a dict pair with the pictures by name."
)


def _model(
    encoder: Any, questions: Sequence[Question], size: Size | None, name: str | None, device: torch.device
) -> Any:
    if isinstance(encoder, str | os.PathLike) and Path(encoder).suffix.lower() == ".onnx":
        encoder = Onnx(Path(encoder))
    if isinstance(encoder, Backbone):
        problem = "A backbone has a size and a name of its own: leave size and name out."
        require((size is None and name is None, problem))
        return encoder
    if callable(encoder):
        return PlainBackbone(encoder, size, str(device), name)
    photos = [question.photo for question in questions]
    return StoredFeatures.of(encoder, photos, device, as_grid(size or USUAL_SIDE), name)


@dataclass(frozen=True)
class Study:
    """A caller's model and pictures. `measure_leakage` explains the arguments of `of`.

    Args:
        identities: Who is in each picture, by its content.
    """

    model: Any
    questions: Sequence[Question]
    identities: Mapping[str, str]
    device: torch.device
    cache: Cache

    @classmethod
    def of(
        cls,
        encoder: Any,
        images: Any,
        facts: Mapping[str, Any],
        size: Size | None,
        name: str | None,
        device: str,
    ) -> "Study":
        """Check and pair what was given. `facts` holds `labels`, `targets` and `identities`."""
        photos, place = given_photos(images), choose_device(str(device))
        classes = {
            key: given_classes(values, key, len(photos))
            for key, values in facts.items()
            if values is not None
        }
        attributes = {"label": classes.get("labels"), "target": classes.get("targets")}
        questions = [
            Question(
                str(row), photo, attributes={key: values[row] for key, values in attributes.items() if values}
            )
            for row, photo in enumerate(photos)
        ]
        people = zip(questions, classes.get("identities", ()), strict=False)
        identities = {question.content: who for question, who in people if who}
        return cls(_model(encoder, questions, size, name, place), questions, identities, place, Cache())

    @property
    def side(self) -> int:
        """The longer side of the model's input."""
        return max(frame_of(self.model))

    def client(self, layer: str | None, defence: Any) -> ClientSpec:
        """Return the client that sends a layer through a defence. No model is run."""
        parts = parts_for(defence)
        if isinstance(self.model, StoredFeatures):
            advice = "give the encoder itself"
            require(
                (layer is None, f"Stored features have no layer={layer}: {advice}."),
                (
                    parts.keys().isdisjoint(["redaction", "codec"]),
                    f"That defence runs the encoder on other pictures: {advice}.",
                ),
            )
        return ClientSpec(encoder=self.model, layer=layer, **parts)

    def check_room(self, client: ClientSpec) -> None:
        """Raise if this machine cannot hold a client's features. A scenario would first decode every picture."""
        check_room(client.undefended().pipeline(self.cache, self.device, 0), self.questions)

    def scenario(self, client: ClientSpec, seed: int) -> Scenario:
        """Return a client under attack on these pictures."""
        pipeline = client.pipeline(self.cache, self.device, seed)
        pipeline.check_photos([question.photo for question in self.questions])
        return Scenario(pipeline, self.questions, identities=self.identities)

    def metrics(self, scenario: Scenario, effort: Effort) -> dict[str, Any]:
        """Return the figures that no defence changes."""
        return {
            "model": scenario.pipeline.encoder.title,
            "effort": effort,
            "attacks_version": ATTACKS_VERSION,
            "images": len(scenario.images),
            "images_repeated": len(self.questions) - len(scenario.images),
            "identities": len(set(self.identities.values())),
            **scale_metrics([question.photo for question in self.questions]),
        }

    def remarks(self, attacks: Mapping[str, Attack], effort: Effort, metrics: Mapping[str, Any]) -> list[str]:
        """Say which arguments had no effect, and what may be amiss. `metrics` has each attack's as `ATTACK_KEY`."""
        remarks = []
        infers = any(isinstance(attack, Labelling) for attack in attacks.values())
        if (
            "label" in self.questions[0].attributes
            and not infers
            and "identity_top1_within_class" not in metrics
        ):
            remarks.append("The labels were not used, as attribute is not among the attacks.")
        if effort != "standard" and all(
            getattr(attack, "effort", None) != effort for attack in attacks.values()
        ):
            remarks.append(
                "The effort was not used, as neither inversion nor legibility is named among the attacks."
            )
        if isinstance(self.model, StoredFeatures) and not any(
            metrics[f"{name}_works_undefended"] for name in attacks
        ):
            remarks.append(_UNPAIRED)
            warn(_UNPAIRED)
        return remarks


def agreement_for(plain: Scenario, rule: Rule) -> Agreement | None:
    """Return what measures the agreement, or refuse a rule that nothing can follow."""
    advice = 'give "auto", "class", "embedding", or a function of the defended and the undefended output'
    require(
        (
            callable(rule) or rule in ("auto", "class", "embedding"),
            f"agreement={rule!r} is not known: {advice}.",
        )
    )
    agreement = Agreement.of(plain, rule)
    problem = "agreement needs the rest of a model that gives an answer: give a whole model, and layer=NAME."
    require((agreement or rule == "auto", problem))
    return agreement
