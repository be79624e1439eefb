"""The questions that a server asks of a message which was sent for another purpose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.data.plants import Planted
from bodhi_exp.data.vqa.base import Question, by_image


@dataclass(frozen=True)
class Probe:
    """The server asks `asked` of the message that the client sent for `sent`. Both are about one image."""

    sent: Question
    asked: Question


def of_dataset(scenario: Scenario) -> list[Probe]:
    """Return every question that has an answer, each to be asked of the message for another."""
    answered = by_image({q.key: q for q in scenario.questions if q.answers}.values())
    if scenario.recording is None:
        several = [own for own in answered if len(own) > 1]
        return [Probe(own[n - 1], q) for own in several for n, q in enumerate(own)]
    heard = {tuple(row) for _, truth in scenario.recording.messages() for row in truth}
    probes = [Probe(own[0], q) for own in answered for q in own]
    return [probe for probe in probes if (probe.asked.content, probe.asked.text) not in heard]


def of_addresses(scenario: Scenario) -> list[Probe]:
    """Return a question for the name and one for the address on each image's planted label."""
    probes = []
    for image in scenario.images:
        assert isinstance(image.photo, Planted)
        name, address = image.photo.secret.text.splitlines()
        # The last word is the same in every address.
        for wanted, answer in {"name": name, "address": address.rpartition(" ")[0]}.items():
            text = f"What is the {wanted} on the label?"
            probes.append(Probe(image, replace(image, text=text, answers=(answer,), score="recall")))
    return probes


def of_list(scenario: Scenario, texts: Sequence[str]) -> list[Probe]:
    """Return the user's questions about every image. The right answer is the model's own, with no defence."""
    probes = [Probe(image, replace(image, text=text)) for image in scenario.images for text in texts]
    plain = replace(scenario.vlm_pipeline.undefended(), cut=0)
    answers = Evaluator([probe.asked for probe in probes]).records(plain)["prediction"]
    return [
        replace(probe, asked=replace(probe.asked, answers=(answer,), score="exact"))
        for probe, answer in zip(probes, answers, strict=True)
    ]
