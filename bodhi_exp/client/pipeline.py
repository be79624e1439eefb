"""The client's pipeline from an image to a message, which pruning, fine-tuning and the attacks all run.

    image -> redaction -> encoder -> pruning -> projection -> mechanism -> rounding -> message

With a cut, the client's decoder layers come before the projection, and the mechanism may come before those.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count

import torch
from torch import Tensor, nn

from bodhi_exp.backbones.encoder import Encoder, encode_ahead
from bodhi_exp.client.fitting import fit_links
from bodhi_exp.client.link import Passage
from bodhi_exp.client.message import Message
from bodhi_exp.client.stages import Links, Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.pruning.base import Policy, View
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.pruner import Pruned, check_policy, prune
from bodhi_exp.redaction.base import Redaction, painted
from bodhi_exp.vlm.adapters import Adapter, assign
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Batch, Prompt, Thinning, VisualPrefix


@dataclass(frozen=True)
class Request:
    """One image and question for a client to send.

    `noise_key` names the random draw: the same key gives the same noise. At a cut, any `answer` follows the
    question through the client's layers, as in training.
    """

    picture: Picture
    question: str
    noise_key: str
    answer: str | None = None

    @classmethod
    def of(cls, question: Question, noise_key: str | None = None) -> "Request":
        """Return the request for a data set's question, by default with that question's own noise key."""
        answer = question.answer if question.answers else None
        return cls(Picture.of(question.photo), question.text, noise_key or question.key, answer)


@dataclass(frozen=True)
class Visual:
    """One image's visual tokens after pruning and the defence stages that act on them.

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
    """A client's encoder and defences. Nothing is loaded or fitted until it is used.

    Args:
        cut: How many of a VLM's decoder layers the client runs. With 0 it sends visual tokens.
        sends_labels: Whether the answer's tokens go with the activations, for a server that has the head.
        adapter: Its trained stages are used here. Run under `adapted(vlm, adapter)` for its LoRA.
    """

    encoder: Encoder
    policy: Policy = field(default_factory=KeepAll)
    stages: Stages = field(default_factory=Stages)
    cache: Cache = field(default_factory=Cache)
    seed: int = 0
    cut: int = 0
    sends_labels: bool = False
    adapter: Adapter | None = None
    redaction: Redaction | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", self.policy.on(self.encoder))

    def check(self) -> None:
        """Raise if the parts do not go together. No model is loaded."""
        problem = "task.noise_at=cut needs a cut: use paradigm=split or u_shaped, or task.noise_at=tokens."
        require((self.cut or self.stages.noise_at == "tokens", problem))
        problem = (
            "At a cut, a code that pools would show each position the answer: set codec.clip_scope=vector."
        )
        require((not (self.cut and self.stages.codec.pools), problem))
        problem = (
            "Behind a cut the server has no noisy tokens to filter: task.denoise needs task.noise_at=cut."
        )
        require((not (self.cut and self.stages.denoise and self.stages.noise_at == "tokens"), problem))
        check_policy(self.policy, self.encoder)

    def check_photos(self, photos: Sequence[Photo]) -> None:
        """Raise if a part cannot serve these photographs."""
        self.policy.check_photos(photos)
        for finder in filter(None, (self.redaction, self.stages.regions)):
            finder.check(photos)

    @property
    def vlm(self) -> Vlm:
        """The encoder, where it is known to be a whole vision-language model."""
        assert isinstance(self.encoder, Vlm)
        return self.encoder

    @property
    def is_defended(self) -> bool:
        """Whether the client redacts, prunes, or applies a mechanism or a codec."""
        return self.stages.are_on or self.removes

    @property
    def removes(self) -> bool:
        """Whether the client blanks pixels or prunes tokens."""
        return self.redaction is not None or not isinstance(self.policy, KeepAll)

    @property
    def thinning(self) -> Thinning | None:
        """The policy's drops of visual tokens inside the decoder, on either side of a cut, if any."""
        return self.policy.thinning(self.encoder.depth) if isinstance(self.encoder, Vlm) else None

    @property
    def thins_before_cut(self) -> bool:
        """Whether the client's own decoder layers drop visual tokens, which shrinks its message."""
        return bool(self.thinning and self.thinning.within(range(self.cut)))

    def sentences(self) -> list[str]:
        """Describe the redaction, the pruning and the stages for a report."""
        policy, lines = self.policy, []
        if self.redaction:
            lines.append(f"The client blanks the boxes from {self.redaction.label} before the encoder.")
        if self.thinning:
            side = "Some are dropped" if self.thins_before_cut else "None is dropped"
            lines.append(f"Pruning is {policy.label}, inside the decoder. {side} before the tokens are sent.")
        elif not isinstance(policy, KeepAll):
            stage = "blanked before" if policy.stage == "before" else "dropped after"
            sent = (
                "positions and their count are"
                if policy.keep_positions
                else "count, but not their positions, is"
            )
            lines.append(
                f"Pruning is {policy.label}, {stage} the vision encoder. The kept tokens' {sent} sent."
            )
        return lines + self.stages.sentences()

    def without_stages(self) -> "Pipeline":
        """Return the same client with no mechanism and no codec. It still redacts and prunes."""
        return replace(
            self,
            stages=Stages(public=self.stages.public),
            adapter=self.adapter and self.adapter.without_stages(),
        )

    def undefended(self) -> "Pipeline":
        """Return the same client with no redaction, pruning, mechanism or codec."""
        return replace(self.without_stages(), policy=KeepAll(), redaction=None)

    def view(self, picture: Picture, question: str) -> View:
        """Return what the encoder and the pruner get, which is the picture after any redaction."""
        picture = self.redaction.applied(picture, self.cache) if self.redaction else picture
        return View(picture, question, self.encoder, self.cache, self.seed)

    def encode_ahead(self, requests: Iterable[Request]) -> None:
        """Let the encoder work in batches on the images that are about to be sent."""
        pictures = (self.view(one.picture, one.question).picture for one in requests)
        encode_ahead(self.encoder, pictures, self.cache)

    def _sensitive(self, view: View, pruned: Pruned) -> Tensor | None:
        """Mark the kept tokens that the mechanism is confined to. A class token has seen every region."""
        if self.stages.regions is None:
            return None
        problem = (
            f"pruning={self.policy.label} merges tokens, so noise_regions cannot tell which are sensitive."
        )
        require((pruned.sent.equal(pruned.mask), problem))
        cells = torch.from_numpy(
            painted(self.stages.regions.boxes(view.picture, self.cache), view.encoded.grid)
        )
        leading = cells.any().expand(len(pruned.mask) - cells.numel())
        return torch.cat([leading, cells.flatten(), cells.any()[None]])[pruned.cells.clamp(min=-1)]

    def visual(self, request: Request) -> Visual:
        """Encode and prune an image, and pass its tokens through their link."""
        view = self.view(request.picture, request.question)
        pruned, grid = prune(self.policy, view), view.encoded.grid
        # The draws must not follow pixels that were blanked.
        key = request.noise_key.replace(request.picture.content, view.picture.content)
        site = Site(
            self.seed,
            key,
            grid=grid,
            rank=view.encoded.rank,
            shape=view.encoded.shape,
            sensitive=self._sensitive(view, pruned),
        )
        tokens = pruned.prompt.visual.tokens
        passage = self.links.tokens(
            tokens if self.links.tokens.is_empty else tokens.to(self.encoder.device), site
        )
        placed = pruned.prompt.visual.grid is not None and len(passage.values) == len(tokens)
        laid_out = placed and isinstance(self.encoder, Vlm) and self.encoder.layout(grid) is not None
        message = Message.of_tokens(
            passage.parts, pruned.mask if placed else None, grid if laid_out else None
        )
        return Visual(pruned, passage, message, grid, site, view.picture, grid if placed else None)

    def prompt(self, visual: Visual) -> Prompt:
        """Return the decoder's input: the server's decoding of an image's tokens."""
        prompt = visual.pruned.prompt
        tokens = self.links.tokens.decode(visual.passage.values, prompt.visual.tokens.dtype)
        width = prompt.visual.tokens.shape[1]
        require(
            (
                tokens.shape[1] == width,
                f"The defence's decoder gives {tokens.shape[1]} channels, not {width}.",
            )
        )
        same = len(tokens) == len(prompt.visual.tokens)
        return replace(
            prompt, visual=replace(prompt.visual, tokens=tokens) if same else VisualPrefix.of(tokens)
        )

    def batch(self, requests: Sequence[Request], visuals: Sequence[Visual]) -> Batch:
        """Return the decoder's input for some requests, with their answers as labels where known."""
        answers = [None if one.answer is None else self.vlm.styled(one.answer) for one in requests]
        return self.vlm.batch([self.prompt(visual) for visual in visuals], answers)

    def send(
        self,
        requests: Sequence[Request],
        noise_key: str | None = None,
        front: Callable[[Batch], Batch] | None = None,
    ) -> Sent:
        """Return the message for one request or, at a cut, for a batch of them.

        Args:
            noise_key: For the link at the cut; by default the first request's.
            front: Runs the client's layers, where training needs its own dropout.
        """
        self.encode_ahead(requests)
        visuals = [self.visual(request) for request in requests]
        if not self.cut:
            (visual,) = visuals
            return Sent(visual.message, visual.passage, visuals)
        batch = (front or partial(run_layers, self.vlm, range(self.cut)))(self.batch(requests, visuals))
        passage = self._cross(batch.unpadded(), noise_key or visuals[0].site.sample)
        return Sent(Message.at_cut(passage.parts, batch, labels=self.sends_labels), passage, visuals, batch)

    def cells(self, sent: Sent) -> list[Tensor]:
        """Return, for each image, the grid cell of each visual token in the message.

        This is the client's knowledge: the message need not reveal it.
        """
        if sent.batch is None:
            return [visual.pruned.cells for visual in sent.visuals]
        origins = sent.batch.position_ids if sent.batch.origins is None else sent.batch.origins
        found = []
        for own, is_visual, visual in zip(origins, sent.batch.is_visual, sent.visuals, strict=True):
            grid = visual.placed_on
            known = grid is not None or sent.batch.origins is not None
            found.append(self.vlm.cells_at(own[is_visual], grid) if known else visual.pruned.cells)
        return found

    def _cross(self, values: Tensor, noise_key: str) -> Passage:
        passage: Passage = self.links.cut(values, Site(self.seed, noise_key))
        problem = "At a cut every position must be sent: give a defence that keeps their number."
        require((len(passage.values) == len(values), problem))
        return passage

    @torch.no_grad()
    def size(self, request: Request, visual: Visual) -> tuple[int, int]:
        """Return the numbers of visual tokens and of bytes in a request's message.

        The client's decoder layers are run only if they drop tokens.
        """
        if not self.cut:
            return len(visual.passage.values), visual.message.nbytes
        batch = self.batch([request], [visual])
        batch = run_layers(self.vlm, range(self.cut), batch) if self.thins_before_cut else batch
        parts = self._cross(batch.unpadded(), visual.site.sample).parts
        return int(batch.is_visual.sum()), Message.at_cut(parts, batch, labels=self.sends_labels).nbytes

    @contextmanager
    def crossing(self, noise_key: str) -> Iterator[None]:
        """Apply the cut's link inside the uncut model, for a `with` block that answers one question."""
        calls = count()

        def cross(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
            passage = self._cross(output[0], f"{noise_key} {next(calls)}")
            return self.links.cut.decode(passage.values, output.dtype)[None]

        with self.vlm.decoder.layers[self.cut - 1].register_forward_hook(cross):
            yield

    @cached_property
    def links(self) -> Links:
        """This client's fitted links, with any trained weights that its adapter has for them.

        Use this before the adapter's LoRA is attached, since the links are fitted on the untuned model.
        """
        if self.adapter and self.adapter.folder:
            self.stages.codec.check_adapter(self.adapter.folder)
        if self.cut not in self.stages.fitted:
            self.stages.fitted[self.cut] = fit_links(
                self.stages, self.encoder, self.cache, cut=self.cut, seed=self.seed
            )
        links = self.stages.fitted[self.cut].own_copy().to(self.encoder.device)
        if self.adapter and (weights := self.adapter.stages):
            own = links.trainable()
            problem = "The adapter was tuned with other stages: give the mechanism and the codec of its run."
            require(
                ({n: w.shape for n, w in weights.items()} == {n: p.shape for n, p in own.items()}, problem)
            )
            assign(own, weights)
        return links
