"""A recording's messages, as the victims of an attack."""

from collections import defaultdict
from dataclasses import replace

import torch

from bodhi_exp.attacks.messages.received import Received, read_cut
from bodhi_exp.attacks.messages.repeats import joined
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.client.message import Message
from bodhi_exp.client.settings import defence_settings, differences, settings_of
from bodhi_exp.core.errors import require
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.recording import ServerRecording


def _latest(messages: list[Received]) -> Received:
    """Rows with no cells may be of other tokens in another message, so then only the latest counts."""
    return messages[0] if any(one.cells is None for one in messages) else joined(messages)


def check_recording(scenario: Scenario, recording: ServerRecording) -> Scenario:
    """Raise if the recording is of another client or other images. Return the scenario with the right victims."""
    pipeline = scenario.vlm_pipeline
    current = settings_of(vlm=pipeline.vlm) | defence_settings(pipeline)
    changed = differences(recording.manifest["settings"], current)
    advice = "Give the same ones, so that the attacker trains against the defence that it faces."
    require((not changed, f"The recording was made with other settings: {changed}. {advice}"))
    problem = "A recording holds as many messages of each image as were sent: leave task.queries out."
    require((scenario.queries == 1, problem))
    asked = {content: text for _, truth in recording.messages() for content, text in truth}
    absent = len(asked.keys() - {question.content for question in scenario.images})
    remedy = "give the run's, with no limit. If it planted secrets, give its plant and its seed too"
    require((not absent, f"{absent} recorded images are not in the data set: {remedy}."))
    questions = sorted(scenario.questions, key=lambda question: question.text != asked.get(question.content))
    unread = Received(torch.empty(0), None, (0, 0))
    return replace(scenario, questions=questions, recorded=dict.fromkeys(asked, unread), recording=recording)


def replaying(scenario: Scenario, recording: ServerRecording) -> Scenario:
    """Return the scenario whose victims are a recording's images."""
    scenario = check_recording(scenario, recording)
    pipeline, photos = scenario.vlm_pipeline, {image.content: image.photo for image in scenario.images}
    messages = defaultdict(list)
    for parts, truth in recording.messages():
        # A server knows each image's size, and so its grid.
        grids = [pipeline.view(Picture.of(photos[content]), text).encoded.grid for content, text in truth]
        for (content, _), one in zip(truth, read_cut(pipeline, Message(parts), grids), strict=True):
            messages[content].append(one)
    # Rows that a defence has shuffled would average to nothing, so there the last message counts.
    restorer = scenario.oracle.restorer(requests_of(scenario.images))
    count = 1 if (restorer and restorer.displaced) or not scenario.can_join else None
    recorded = {c: replace(_latest(own[::-1][:count]), text=None) for c, own in messages.items()}
    return replace(scenario, recorded=recorded)
