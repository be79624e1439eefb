"""The client's pipeline from an image to a message, which pruning, fine-tuning and the attacks all run.

    image -> redaction -> encoder -> pruning -> projection -> mechanism -> rounding -> message

A vision-language model's client may go on into its decoder: see `VlmPipeline`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import ClassVar, Self

import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.backbones.encoder import BackboneLayer, Encoder, encode_ahead
from bodhi_exp.client.link import Examples, Link, Passage
from bodhi_exp.client.message import Message
from bodhi_exp.client.stages import Links, Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.progress import track
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import NEUTRAL, Question
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.pruning.base import Policy, View
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.pruner import Pruned, prune
from bodhi_exp.redaction.base import Redaction, painted
from bodhi_exp.vlm.sequences import Batch


@dataclass(frozen=True)
class Request:
    """One picture for a client to send, and any question about it.

    `noise_key` names the random draw: the same key gives the same noise. At a cut, any `answer` follows the
    question through the client's layers, as in training. `attributes` are the data set's facts about the image.
    """

    picture: Picture
    question: str | None
    noise_key: str
    answer: str | None = None
    attributes: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, question: Question, noise_key: str | None = None) -> "Request":
        """Return the request for a data set's question, by default with that question's own noise key."""
        answer = question.answer if question.answers else None
        return cls(
            Picture.of(question.photo), question.text, noise_key or question.key, answer, question.attributes
        )

    @classmethod
    def of_picture(cls, picture: Picture, noise_key: str) -> "Request":
        """Return the request for a picture that comes with no question."""
        return cls(picture, None, noise_key)

    def load(self) -> Image.Image:
        """Return the picture, in RGB."""
        return self.picture.load()


@dataclass(frozen=True)
class Visual:
    """One image's visual tokens after pruning, and after any mechanism and codec that act on them.

    Args:
        message: What is sent if the client runs no decoder layer.
        site: Where the link drew its noise, and for which of the tokens.
        picture: What the encoder got, after any redaction.
        placed_on: The grid, if the tokens go on at their cells' positions.
    """

    pruned: Pruned
    passage: Passage
    message: Message
    grid: Grid
    site: Site
    picture: Picture
    placed_on: Grid | None


@dataclass(frozen=True)
class Sent:
    """A message, with the client's own intermediate results. Only `message` leaves the device.

    Args:
        passage: The record of the last link, from which the message was packed.
        batch: At a cut, the output of the client's layers.
    """

    message: Message
    passage: Passage
    visuals: Sequence[Visual]
    batch: Batch | None = None


@dataclass(frozen=True)
class Pipeline:
    """A client's encoder and defences. Nothing is loaded or fitted until it is used."""

    encoder: Encoder
    policy: Policy = field(default_factory=KeepAll)
    stages: Stages = field(default_factory=Stages)
    cache: Cache = field(default_factory=Cache)
    seed: int = 0
    redaction: Redaction | None = None

    has_decoder: ClassVar[bool] = False  # does a language model answer questions from the tokens?

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", self.policy.on(self.encoder))

    def check(self) -> None:
        """Raise if the parts do not go together. No model is loaded."""
        if self.stages.noise_at == "cut" and self.sends_tokens:
            raise InputError(
                "task.noise_at=cut needs a cut: use paradigm=split or u_shaped, or task.noise_at=tokens."
            )
        self.check_policy()

    def check_policy(self) -> None:
        """Raise if the pruning policy cannot serve the encoder."""
        if self.policy.needs_vlm:
            name = self.policy.label.removesuffix(self.policy.caveat)
            advice = "choose random, uniform or divprune, or leave backbone out"
            raise InputError(f"pruning={name} needs a VLM: {advice}.")

    def key(self) -> str:
        """Return a digest of the seed and of the parts' settings, weights and code, for cache keys."""
        return digest(describe([self.redaction, self.encoder, self.policy, self.stages]), self.seed)

    def check_photos(self, photos: Sequence[Photo]) -> None:
        """Raise if a part cannot serve these photographs."""
        self.policy.check_photos(photos)
        for finder in filter(None, (self.redaction, self.stages.regions)):
            finder.check(photos)

    @property
    def is_defended(self) -> bool:
        """Whether the client redacts, prunes, or applies a mechanism or a codec."""
        return self.stages.are_on or self.removes

    @property
    def removes(self) -> bool:
        """Whether the client blanks pixels or prunes tokens."""
        return self.redaction is not None or not isinstance(self.policy, KeepAll)

    @property
    def sends_tokens(self) -> bool:
        """Whether the message holds the image's tokens, and not the output of further layers."""
        return True

    def _pruning_sentence(self) -> str:
        policy = self.policy
        stage = "blanked before" if policy.stage == "before" else "dropped after"
        sent = (
            "positions and their count are" if policy.keep_positions else "count, but not their positions, is"
        )
        return f"Pruning is {policy.label}, {stage} the vision encoder. The kept tokens' {sent} sent."

    def sentences(self) -> list[str]:
        """Describe the redaction, the pruning and the stages for a report."""
        lines = []
        if self.redaction:
            lines.append(self.redaction.sentence)
        if not isinstance(self.policy, KeepAll):
            lines.append(self._pruning_sentence())
        return lines + self.stages.sentences()

    def without_stages(self) -> Self:
        """Return the same client with no mechanism and no codec. It still redacts and prunes."""
        return replace(self, stages=Stages(public=self.stages.public))

    def undefended(self) -> Self:
        """Return the same client with no redaction, pruning, mechanism or codec."""
        return replace(self.without_stages(), policy=KeepAll(), redaction=None)

    def view(self, picture: Picture, question: str | None = None) -> View:
        """Return what the encoder and the pruner get, which is the picture after any redaction.

        For a picture with no question, a policy or a decoder that needs one gets a neutral one.
        """
        picture = self.redaction.applied(picture, self.cache) if self.redaction else picture
        return View(picture, NEUTRAL if question is None else question, self.encoder, self.cache, self.seed)

    def encode_ahead(self, requests: Iterable[Request]) -> None:
        """Let the encoder work in batches on the images that are about to be sent."""
        encode_ahead(self.encoder, (self.view(one.picture).picture for one in requests), self.cache)

    def _sensitive(self, view: View, pruned: Pruned) -> Tensor | None:
        """Mark the kept tokens that the mechanism is confined to. A class token has seen every region."""
        if self.stages.regions is None:
            return None
        if not pruned.sent.equal(pruned.mask):
            raise InputError(
                f"pruning={self.policy.label} merges tokens, so noise_regions cannot tell which are sensitive."
            )
        boxes = self.stages.regions.boxes(view.picture, self.cache)
        cells = torch.from_numpy(painted(boxes, view.encoded.grid))
        leading = cells.any().expand(len(pruned.mask) - cells.numel())
        return torch.cat([leading, cells.flatten(), cells.any()[None]])[pruned.cells.clamp(min=-1)]

    def visual(self, request: Request) -> Visual:
        """Encode and prune an image, and pass its tokens through their link."""
        view = self.view(request.picture, request.question)
        pruned, image = prune(self.policy, view), view.encoded
        # The draws must not follow pixels that were blanked.
        key = request.noise_key.replace(request.picture.content, view.picture.content)
        grid, sensitive = image.grid, self._sensitive(view, pruned)
        site = Site(self.seed, key, grid=grid, rank=image.rank, shape=image.shape, sensitive=sensitive)
        link, tokens = self.links.tokens, pruned.prompt.visual.tokens
        passage = link(tokens if link.is_empty else tokens.to(self.encoder.device), site)
        placed = pruned.prompt.visual.grid is not None and len(passage.values) == len(tokens)
        if placed:
            message = Message.of_tokens(passage.parts, pruned.mask, self._sent_grid(grid))
        else:
            message = Message.of_tokens(passage.parts, None)
        return Visual(pruned, passage, message, grid, site, view.picture, grid if placed else None)

    def _sent_grid(self, grid: Grid) -> Grid | None:
        """Return the grid if the server needs it to place the tokens, so that it is part of the message."""
        return None

    def send(self, requests: Sequence[Request]) -> Sent:
        """Return the message for one request."""
        self.encode_ahead(requests)
        (visual,) = map(self.visual, requests)
        return Sent(visual.message, visual.passage, [visual])

    def cells(self, sent: Sent) -> list[Tensor]:
        """Return, for each image, the grid cell of each visual token in the message.

        This is the client's knowledge: the message need not reveal it.
        """
        return [visual.pruned.cells for visual in sent.visuals]

    def _fitted_links(self) -> Links:
        """Fit the stages on the public images, unless another client with the same stages has."""
        if 0 not in self.stages.fitted:
            links = self.stages.unfitted(has_cut=False)
            is_served = isinstance(self.encoder, BackboneLayer) and self.encoder.may_have_server
            links.tokens.fit(self._public_tokens(), self.encoder.device, decodes=is_served)
            self.stages.fitted[0] = links
        return self.stages.fitted[0].own_copy().to(self.encoder.device)

    def _public_tokens(self) -> Callable[[], Examples]:
        """Return a function that yields the public images' tokens. They are not pruned, so all tasks fit alike."""
        encoder, public = self.encoder, self.stages.public

        @cache
        def pictures() -> list[Picture]:
            usual = public.pictures()
            wanted = self.stages.codec.public_pictures(*encoder.encoded(usual[0], self.cache).tokens.shape)
            return public.pictures(wanted) if wanted > len(usual) else usual

        def tokens() -> Examples:
            encode_ahead(encoder, pictures(), self.cache)
            for number, picture in enumerate(track(pictures(), "Reading public images", len(pictures()))):
                image = encoder.encoded(picture, self.cache)
                site = Site(
                    self.seed, f"public {number}", grid=image.grid, rank=image.rank, shape=image.shape
                )
                yield image.tokens, site

        return tokens

    @cached_property
    def links(self) -> Links:
        """This client's own copy of its fitted stages."""
        return self._fitted_links()

    def fit(self) -> Links:
        """Fit the stages now, and not at their first use, such as before the model is changed or unloaded."""
        return self.links

    @property
    def last_link(self) -> Link:
        """The link from which the message is packed, and which a server unpacks it with."""
        return self.links.tokens if self.sends_tokens else self.links.cut

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the client ready to send, for a `with` block."""
        self.fit()
        yield
