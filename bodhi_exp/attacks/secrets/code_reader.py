"""A server that reads planted codes. It practises on codes of its own, sent through the same defence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.secrets.asking import AskingServer, Reading, readings
from bodhi_exp.attacks.secrets.practice import practice_photos
from bodhi_exp.attacks.secrets.spelling import digit_likelihoods, spell
from bodhi_exp.backbones.encoder import framed_mask
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import CODE_PREFIX, SECRET, Code, Planted
from bodhi_exp.data.vqa.base import NEUTRAL
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.learner import Learner
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import Adapter, adapted
from bodhi_exp.vlm.answers import prompt_key
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import with_only
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

TRIAL_PICTURES = 16  # on which it chooses how to read, and which it is never tuned on
_ENOUGH = 0.8  # of those pictures, for tuning to be needless
_MAPPED_PICTURES = 64
_PHRASINGS = (f"What is the {CODE_PREFIX} number?", "What does the label say?", "Transcribe the text.")
_OPENING = f"The {CODE_PREFIX} number is"
_BATCH, _RATE, _LORA = 8, 1e-3, Lora(rank=8, alpha=16, dropout=0.0)
_FOCUS, _BOOST, _FLOOR = 24, 0.7, 0.02


def _focused(reading: Reading, labels: Tensor, others: Tensor) -> Reading:
    """Keep the tokens that most resemble a label's, and strengthen that part of them.

    A vision encoder copies what it has read into tokens far from the text, and this finds those.
    """
    wanted, usual = labels.T.cov(), others.T.cov()
    floor = _FLOOR * usual.diagonal().mean() * torch.eye(len(usual))
    wiener, mean = torch.linalg.lstsq(wanted + usual + floor, wanted).solution, others.mean(dim=0)

    def read(one: Received) -> VisualPrefix:
        prefix = reading(one)
        parts = (prefix.tokens.float() - mean) @ wiener
        kept = parts.norm(dim=1).topk(min(_FOCUS, len(parts))).indices.sort().values
        return replace(prefix, tokens=prefix.tokens + _BOOST * parts).keep(kept)

    return read


def _tuned(
    vlm: Vlm, prefixes: Sequence[VisualPrefix], codes: Sequence[str], epochs: int
) -> dict[str, Tensor]:
    """Return LoRA weights under which the decoder reads these codes better."""
    own = with_only(vlm, range(vlm.depth), vlm.device, front=True, head=True)
    learner, rng = Learner(own, _LORA.config(vlm.name), Schedule(accumulation=1), 0), stream(0, "reader")
    steps = [rows for _ in range(epochs) for rows in batches(rng.permutation(len(codes)).tolist(), _BATCH)]
    for step, rows in enumerate(track(steps, "Tuning the server's decoder", len(steps))):
        prompts = [Prompt(prefixes[row], _PHRASINGS[step % len(_PHRASINGS)]) for row in rows]
        learner.add_loss(-digit_likelihoods(own, prompts, _OPENING, [codes[row] for row in rows]).mean())
        learner.step(_RATE * min(10 * (step + 1), len(steps) - step) / len(steps))
    return learner.weights()


@dataclass(frozen=True)
class CodeReader:
    """Reads a planted code from a message, with the server's decoder and any adapter that it has tuned."""

    vlm: Vlm
    reading: Reading
    adapter: Adapter | None = None

    def __call__(self, messages: Sequence[Received], digits: int) -> list[str]:
        """Return the code in each message. Every phrasing votes on every digit."""
        votes = ([Prompt(prefix, text) for text in _PHRASINGS] for prefix in map(self.reading, messages))
        with adapted(self.vlm, self.adapter):
            groups = batches(track(votes, "Reading codes", len(messages)), _BATCH)
            return [code for group in groups for code in spell(self.vlm, group, _OPENING, digits)]

    @torch.no_grad()
    def likelihoods(self, messages: Sequence[Received], codes: Sequence[str]) -> Tensor:
        """Return the log-probability of each true digit, shape (messages, digits)."""
        prompts = [Prompt(self.reading(one), _PHRASINGS[0]) for one in messages]
        with adapted(self.vlm, self.adapter):
            return digit_likelihoods(self.vlm, prompts, _OPENING, codes)

    @classmethod
    def after(cls, server: AskingServer, plant: Code, count: int, epochs: int) -> "CodeReader":
        """Return the best reader after practice on `count` pictures with codes of the attacker's own.

        It chooses a reading on the first few. Unless that reads most of them, it tunes on the others.
        """
        pipeline = server.pipeline
        vlm, scenes = pipeline.vlm, pipeline.stages.public.photos
        first = practice_photos(scenes, plant, min(count, _MAPPED_PICTURES))

        def requests(photos: Sequence[Planted]) -> list[Request]:
            return [
                Request.of_picture(picture, f"practice {picture.content}")
                for picture in map(Picture.of, photos)
            ]

        def sent(photos: Sequence[Planted]) -> list[Received]:
            own = list(server.client.query(requests(photos)))
            return own if pipeline.policy.keep_positions else [replace(one, cells=None) for one in own]

        def best(readers: Sequence[CodeReader]) -> tuple[CodeReader, Tensor]:
            scored = ((one, one.likelihoods(trial, codes)) for one in readers)
            return max(scored, key=lambda pair: float(pair[1].mean()))

        trial, codes = sent(first[:TRIAL_PICTURES]), [photo.secret.text for photo in first[:TRIAL_PICTURES]]
        plain, likelihoods = best([cls(vlm, one) for one in readings(server, requests(first))])
        read_in_full = (likelihoods.exp().amin(dim=1) > 0.5).float().mean()
        if not epochs or count <= TRIAL_PICTURES or read_in_full >= _ENOUGH:
            return plain

        training = practice_photos(scenes, plant, count)[TRIAL_PICTURES:]
        messages, truths = sent(training), [photo.secret.text for photo in training]
        images = [pipeline.undefended().view(one.picture).encoded for one in requests(training)]
        covered = torch.cat(
            [coverage(framed_mask(vlm, _label(p)), i.grid) > 0 for p, i in zip(training, images, strict=True)]
        )
        tokens = torch.cat([image.tokens.float() for image in images])
        usable = min(covered.sum(), (~covered).sum()) > 1
        reading = _focused(plain.reading, tokens[covered], tokens[~covered]) if usable else plain.reading
        prefixes = list(map(reading, messages))
        causes = [prompt_key(vlm, Prompt(prefix, NEUTRAL), "loss") for prefix in prefixes]
        weights = pipeline.cache.fetch(
            "readers",
            digest(causes, truths, epochs, code_digest(_tuned)),
            lambda: _tuned(vlm, prefixes, truths, epochs),
        )
        return best([plain, cls(vlm, reading, Adapter(_LORA.config(vlm.name), dict(weights)))])[0]


def _label(photo: Planted) -> NDArray[np.bool_]:
    mask = photo.mask([SECRET])
    assert mask is not None
    return mask
