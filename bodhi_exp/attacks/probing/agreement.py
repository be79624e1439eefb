"""What a defence costs, without labels: how often the rest of the model still gives the same answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.cut import RestOfModel
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.intervals import clustered_rate
from bodhi_exp.core.progress import track, warn_once
from bodhi_exp.core.rows import parts_of
from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question

Same = Callable[[Any, Any], Any]  # from the defended and the undefended output, to a truth or a share
Rule = Literal["auto", "class", "embedding"] | Same

_EMBEDDINGS = "image_embeds", "pooler_output"  # as transformers names them
_CONSTANTS_TRIED = 32
_FEWEST_IMAGES, _MOST_IMAGES, _MOST_VALUES = 128, 4000, 32_000_000  # whose outputs are kept


class _UndefinedError(Exception):
    """Says why there is no agreement."""


def _answer(output: Any) -> Tensor:
    """Return the one tensor of a model's output that is its answer."""
    if isinstance(output, Mapping) and "pred_boxes" not in output:
        output = next((output[key] for key in ("logits", *_EMBEDDINGS) if key in output), output)
    tensors = [part for _, part in parts_of(output) if isinstance(part, Tensor)]
    if len(tensors) != 1 or (tensors[0].numel() == 1 and tensors[0].is_floating_point()):
        raise _UndefinedError("the model gives neither classes nor an embedding: give agreement a function")
    return tensors[0].cpu().squeeze()


def _classifies(output: Any, server: RestOfModel) -> bool:
    answer = _answer(output)
    if isinstance(output, Mapping) and any(key in output for key in ("logits", *_EMBEDDINGS)):
        return "logits" in output
    if not answer.is_floating_point():
        return True
    is_normalised = abs(float(answer.float().norm()) - 1) < 1e-2 and bool((answer < 0).any())
    return server.has_linear_head and answer.ndim == 1 and not is_normalised


def _top_class(output: Any) -> Tensor:
    """Scores of shape (classes, height, width), or (places, classes), give a class at each place."""
    answer = _answer(output)
    return answer.argmax(dim=0 if answer.ndim > 2 else -1) if answer.is_floating_point() else answer


def _same_class(defended: Any, undefended: Any) -> float:
    return float((_top_class(defended) == _top_class(undefended)).float().mean())


def _unit(output: Any) -> Tensor:
    return functional.normalize(_answer(output).flatten().float(), dim=0)


def _same_neighbour(undefended: Sequence[Any]) -> Callable[[Any, int], float]:
    """An embedding's answer is the most similar other picture, among the undefended ones."""
    gallery = torch.stack(list(map(_unit, undefended)))

    def nearest(unit: Tensor, own: int) -> int:
        return int((gallery @ unit).index_fill(0, torch.tensor(own), -torch.inf).argmax())

    return lambda output, own: float(nearest(_unit(output), own) == nearest(gallery[own], own))


def _share(value: Any) -> float:
    try:
        share = float(value)
    except (TypeError, ValueError, RuntimeError):
        share = np.nan
    if not 0 <= share <= 1:
        raise InputError(f"agreement returned {value!r:.60}: return True, False or one number from 0 to 1.")
    return share


def _tokens(scenario: Scenario, message: Received, clean: Received) -> Tensor:
    """Return a message as the layer's tokens again. A cell that was dropped gets the mean of the others."""
    pipeline = scenario.pipeline
    values = pipeline.last_link.decode(message.values.to(pipeline.encoder.device), torch.float32).cpu()
    if values.shape == clean.values.shape:
        return values
    if message.cells is None or clean.cells is None or values.shape[1] != clean.values.shape[1]:
        raise _UndefinedError("the server cannot put the message's rows back in their places")
    return replace(message, values=values).on(clean.grid).rows_at(clean.cells, values.mean(dim=0))


@dataclass(frozen=True)
class Agreement:
    """Runs the server's part of a model on defended messages, and compares with its undefended answers.

    Args:
        images: All the scenario's, or a sample of a large set.
        undefended: The model's output, or its top class, for each of the images.
        kind: What is compared, in words.
        same: From an output and an image's index, to how far it is that image's undefended answer.
    """

    server: RestOfModel
    images: Sequence[Question]
    undefended: Sequence[Any]
    kind: str
    same: Callable[[Any, int], float]

    @classmethod
    @torch.no_grad()
    def of(cls, plain: Scenario, rule: Rule = "auto") -> "Agreement | None":
        """Run the undefended client's server. None if the rest of the model, or its kind of answer, is not known."""
        encoder = plain.pipeline.encoder
        server = encoder.server() if isinstance(encoder, BackboneLayer) else None
        if server is None:
            return None
        example = server.run(plain.as_sent(plain.images[:1])[0].values)
        size = sum(part.numel() for _, part in parts_of(example) if isinstance(part, Tensor))
        images = plain.sample(
            plain.images, min(_MOST_IMAGES, max(_FEWEST_IMAGES, _MOST_VALUES // max(size, 1)))
        )
        messages = track(plain.as_sent(images), "Running the rest of the model", len(images))
        running = (server.run(message.values) for message in messages)
        if callable(rule):
            function, outputs = rule, list(running)
            return cls(
                server, images, outputs, "answer", lambda output, own: _share(function(output, outputs[own]))
            )
        try:
            classifies = _classifies(example, server)
        except _UndefinedError as reason:
            warn_once(f"agreement is not measured, as {reason}.")
            return None
        if rule == "class" or (rule == "auto" and classifies):
            classes = list(map(_top_class, running))  # a segmenter's scores are megabytes each
            return cls(
                server, images, classes, "top class", lambda output, own: _same_class(output, classes[own])
            )
        outputs = list(running)
        return cls(server, images, outputs, "most similar picture", _same_neighbour(outputs))

    @cached_property
    def baseline(self) -> float:
        """The agreement of the best server that always gives one picture's answer, among a random few."""
        count = len(self.undefended)
        tried = stream(0, "constant answers").permutation(count)[:_CONSTANTS_TRIED]
        return max(fmean(self.same(self.undefended[one], own) for own in range(count)) for one in tried)

    @torch.no_grad()
    def metrics(self, scenario: Scenario) -> dict[str, Any]:
        """Return the agreement with its interval and its baseline, or nothing if the server cannot use the messages."""
        images = self.images
        outputs: Iterable[Any] = self.undefended
        if scenario.pipeline.is_defended:
            pairs = zip(scenario.as_sent(images), scenario.undefended.as_sent(images), strict=True)
            running = track(pairs, "Running the rest of the model", len(images))
            outputs = (self.server.run(_tokens(scenario, *pair)) for pair in running)
        try:
            agreed = [self.same(output, own) for own, output in enumerate(outputs)]
        except _UndefinedError as reason:
            warn_once(f"agreement is not measured, as {reason}.")
            return {}
        estimate = clustered_rate(agreed, list(map(scenario.cluster, images)))
        return estimate.named("agreement") | {"agreement_baseline": self.baseline, "agreement_on": self.kind}
