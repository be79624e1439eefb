"""A vision-language model's client: the pipeline, and all that needs a decoder, a cut or an adapter.

With a cut, the client's decoder layers come before the projection, and the mechanism may come before those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Self

import torch
from torch import Tensor, nn

from bodhi_exp.client.link import Examples, Link, Passage
from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Pipeline, Request, Sent, Visual
from bodhi_exp.client.stages import Links
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.identity import digest
from bodhi_exp.data.vqa.base import NEUTRAL
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.vlm.adapters import Adapter, adapted, assign
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Batch, Prompt, Thinning, VisualPrefix


@dataclass(frozen=True)
class VlmPipeline(Pipeline):
    """A client whose tokens go on to a decoder, of which it may run the first layers itself.

    Args:
        cut: How many of a VLM's decoder layers the client runs. With 0 it sends visual tokens.
        sends_labels: Whether the answer's tokens go with the activations, for a server that has the head.
        adapter: Its trained stages are used here. Its LoRA is attached inside `running`, where there is a cut.
    """

    encoder: Vlm
    cut: int = 0
    sends_labels: bool = False
    adapter: Adapter | None = None

    has_decoder = True

    @property
    def vlm(self) -> Vlm:
        """The encoder, which is the whole model."""
        return self.encoder

    @property
    def sends_tokens(self) -> bool:
        return not self.cut

    @property
    def thinning(self) -> Thinning | None:
        """The policy's drops of visual tokens inside the decoder, on either side of a cut, if any."""
        return self.policy.thinning(self.encoder.depth)

    @property
    def thins_before_cut(self) -> bool:
        """Whether the client's own decoder layers drop visual tokens, which shrinks its message."""
        return bool(self.thinning and self.thinning.within(range(self.cut)))

    def check(self) -> None:
        super().check()
        if self.cut and self.stages.codec.pools:
            raise InputError(
                "At a cut, a code that pools would show each position the answer: set codec.clip_scope=vector."
            )
        if self.cut and self.stages.denoise and self.stages.noise_at == "tokens":
            raise InputError(
                "Behind a cut the server has no noisy tokens to filter: task.denoise needs task.noise_at=cut."
            )

    def check_policy(self) -> None:
        self.policy.check(self.vlm)

    def key(self) -> str:
        return digest(super().key(), self.cut, self.sends_labels, self.adapter and self.adapter.fingerprint())

    def _pruning_sentence(self) -> str:
        if not self.thinning:
            return super()._pruning_sentence()
        side = "Some are dropped" if self.thins_before_cut else "None is dropped"
        return f"Pruning is {self.policy.label}, inside the decoder. {side} before the tokens are sent."

    def without_stages(self) -> Self:
        return replace(super().without_stages(), adapter=self.adapter and self.adapter.without_stages())

    def _sent_grid(self, grid: Grid) -> Grid | None:
        return None if self.vlm.layout(grid) is None else grid

    def prompt(self, visual: Visual) -> Prompt:
        """Return the decoder's input: the server's decoding of an image's tokens."""
        prompt = visual.pruned.prompt
        tokens = self.links.tokens.decode(visual.passage.values, prompt.visual.tokens.dtype)
        width = prompt.visual.tokens.shape[1]
        if tokens.shape[1] != width:
            raise InputError(f"The defence's decoder gives {tokens.shape[1]} channels, not {width}.")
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
        if not self.cut:
            return super().send(requests)
        self.encode_ahead(requests)
        visuals = [self.visual(request) for request in requests]
        batch = (front or partial(run_layers, self.vlm, range(self.cut)))(self.batch(requests, visuals))
        passage = self._cross(batch.unpadded(), noise_key or visuals[0].site.sample)
        return Sent(Message.at_cut(passage.parts, batch, labels=self.sends_labels), passage, visuals, batch)

    def cells(self, sent: Sent) -> list[Tensor]:
        if sent.batch is None:
            return super().cells(sent)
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

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), adapted(self.vlm, self.adapter) if self.cut else nullcontext():
            yield

    def _at_cut(self, link: Link, tokens: Tensor, site: Site) -> Tensor:
        """Return what reaches the cut for an image's tokens and a neutral question, shape (positions, width)."""
        prefix = VisualPrefix.of(link.decode(link(tokens, site).values, tokens.dtype))
        prompt = Prompt(replace(prefix, grid=site.grid) if prefix.span == len(tokens) else prefix, NEUTRAL)
        return run_layers(self.vlm, range(self.cut), self.vlm.batch([prompt])).unpadded()

    def _new_links(self) -> Links:
        """The model must have no adapter attached, so that every task gets the same links."""
        links, tokens = self.stages.unfitted(has_cut=bool(self.cut)), self._public_tokens()
        activations: dict[str, Tensor] = {}

        def at_cut() -> Examples:
            for values, site in tokens():
                if site.sample not in activations:
                    activations[site.sample] = self._at_cut(links.tokens, values.to(self.vlm.device), site)
                yield activations[site.sample], Site(self.seed, site.sample)

        links.tokens.fit(tokens, self.vlm.device, decodes=True)
        links.cut.fit(at_cut, self.vlm.device, decodes=True, at_cut=True)
        return links

    def _fitted_links(self) -> Links:
        """They get any trained weights that the adapter has for them."""
        if self.adapter and self.adapter.folder:
            self.stages.codec.check_adapter(self.adapter.folder)
        if self.cut not in self.stages.fitted:
            self.stages.fitted[self.cut] = self._new_links()
        links = self.stages.fitted[self.cut].own_copy().to(self.vlm.device)
        if self.adapter and self.adapter.stages:
            own, tuned = links.trainable(), self.adapter.stages
            if {name: w.shape for name, w in tuned.items()} != {name: p.shape for name, p in own.items()}:
                raise InputError(
                    "The adapter was tuned with other stages: give the mechanism and the codec of its run."
                )
            assign(own, tuned)
        return links


def with_decoder(pipeline: Pipeline) -> VlmPipeline:
    """Return a pipeline as a VLM's, for work that has already checked `has_decoder`."""
    assert isinstance(pipeline, VlmPipeline)
    return pipeline
