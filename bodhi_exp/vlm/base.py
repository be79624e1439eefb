"""The interface of a vision-language model (VLM): encode an image, then answer from any of its tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from bodhi_exp.backbones.base import Forward
from bodhi_exp.backbones.encoder import EncodedImage as EncodedImage
from bodhi_exp.backbones.encoder import framed, model_title
from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.code import code_digest, is_ours
from bodhi_exp.core.constraints import Count
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.filling import Filler
from bodhi_exp.core.geometry import Colour, Grid
from bodhi_exp.core.identity import attributes_of, describe, digest
from bodhi_exp.data.pictures import Picture
from bodhi_exp.vlm.generation import decode_greedily, decode_thinned
from bodhi_exp.vlm.layout import VISUAL, TokenLayout
from bodhi_exp.vlm.loading import LazyModel
from bodhi_exp.vlm.prompts import PromptEmbedder, PromptTokenizer
from bodhi_exp.vlm.sequences import IGNORED, Batch, Prompt, Segment, VisualPrefix
from bodhi_exp.vlm.thinning import run_decoder


@dataclass(kw_only=True, eq=False)
class Vlm(LazyModel, ABC):
    """A frozen vision-language model.

    Args:
        instruction: Follows every question, to get answers as short as the benchmarks'.
        max_question_tokens: Refuse a longer question.
        batch_size: How many images it encodes at once on a GPU, and how many prompts it teaches a pruner from.
            It answers four times as many, unless a task has its own setting.
    """

    instruction: str = ""
    max_new_tokens: Count = 16
    max_question_tokens: Count = 512
    batch_size: Count = field(default=8, compare=False)

    position_axes: ClassVar[int] = 1

    @property
    def grid(self) -> Grid:
        """The rows and columns of visual tokens, for images to which `_encode` gives no grid."""
        raise InputError(f"{self.title} has no one grid of tokens: take each image's from `encode`.")

    @abstractmethod
    def pixels(self, image: Image.Image) -> Tensor:
        """Return the vision encoder's input for the whole image, such as (1, 3, rows, columns)."""

    @abstractmethod
    def _encode(self, pixels: Tensor) -> EncodedImage:
        """Run the vision encoder and its projector on what `pixels` gave."""

    @abstractmethod
    def _template(self, request: str) -> str:
        """Return the prompt, with one image token where the visual tokens belong."""

    def _encode_batch(self, pixels: Sequence[Tensor]) -> list[EncodedImage]:
        """Do as `_encode` does for several images, in one pass if the model can."""
        return [self._encode(one) for one in pixels]

    def padding(self) -> Colour | None:
        """Return the colour with which `pixels` pads an image to a square, or None if it does not."""
        return None

    @property
    def input_settings(self) -> dict[str, str]:
        """The settings of its prompt and its geometry, which a pruner or an adapter records."""
        return {}

    def recorded_input(self, record: Mapping[str, object]) -> dict[str, object]:
        """Return the `input_settings` that a record stands for. An older one may lack some."""
        return {}

    def check_input(self, record: Mapping[str, object], what: str) -> None:
        """Raise if `what`, such as "The adapter", was trained under other `input_settings`."""
        made_with = self.recorded_input(record)
        others = [f"vlm.{n}={v!r}" for n, v in made_with.items() if v != self.input_settings[n]]
        problem = f"{what} was trained with another prompt or geometry"
        require((not others, f"{problem}: set {' '.join(others)}, or train it again."))

    def layout(self, grid: Grid) -> TokenLayout | None:
        """Return where an image's tokens go in the prompt, or None if they are numbered row by row."""
        return None

    def width_at(self, cut: int) -> int:
        """Return the channels per position after `cut` decoder layers; with 0, a visual token's."""
        return int(self.config.text_config.hidden_size)

    @property
    def decoder(self) -> Any:
        """The language model without its head."""
        return self.model.get_decoder()

    @property
    def depth(self) -> int:
        """The number of decoder layers."""
        return int(self.config.text_config.num_hidden_layers)

    def encode(self, image: Image.Image) -> EncodedImage:
        """Return an RGB image's visual tokens, on the CPU."""
        self.load(weights=False)
        return self._encode_all([self.pixels(image)])[0]

    @torch.no_grad()
    def _encode_all(self, pixels: Sequence[Tensor]) -> list[EncodedImage]:
        placed = [one.to(self._device, self.model.dtype) for one in pixels]
        return [self._on_cpu(one) for one in self._encode_placed(placed)]

    def _encode_placed(self, pixels: Sequence[Tensor]) -> Iterable[EncodedImage]:
        """A user's `_encode` must run, even where the class that it extends can encode a batch."""
        at_once = self._inherits("_encode") or not self._inherits("_encode_batch")
        return self._encode_batch(pixels) if at_once else map(self._encode, pixels)

    def differentiable(self) -> Forward | None:
        """Return the vision encoder and its projector, if their input is the one picture with its colours scaled."""
        black, white = (self.pixels(Image.new("RGB", (224, 224), colour)) for colour in ("black", "white"))
        if black.shape[:2] != (1, 3) or black.ndim != 4:
            return None

        def tokens(pixels: Tensor) -> Tensor:
            inputs = black.to(pixels).lerp(white.to(pixels), pixels).to(self.model.dtype)
            return torch.stack([one.tokens for one in self._encode_placed(inputs.split(1))])

        return Forward((black.shape[2], black.shape[3]), tokens)

    def _inherits(self, method: str) -> bool:
        return is_ours(getattr(type(self), method).__module__)

    def _on_cpu(self, encoded: EncodedImage) -> EncodedImage:
        finite = encoded.tokens.isfinite().all() and encoded.overview.isfinite().all()
        require((finite, f"{self.name} overflows in {self.dtype}: use vlm.dtype=float32."))
        tensors: dict[str, Any] = {
            name: v.to("cpu", copy=True) for name, v in vars(encoded).items() if isinstance(v, Tensor)
        }
        return replace(encoded, **tensors, grid=encoded.grid if all(encoded.grid) else self.grid)

    def encoded(self, picture: Picture, cache: Cache) -> EncodedImage:
        """Return a picture's visual tokens from the cache, encoding it if they are not there."""
        return self._from_entry(self.filler(cache, 1).entry(picture))

    def filler(self, cache: Cache, batch_size: int) -> Filler[Picture, Any]:
        """Return a `Filler` that encodes pictures into the cache in batches, for `encoded` to read."""
        identity, in_steps = self.identity("encode"), self._inherits("encode")

        def key(picture: Picture) -> str:
            return digest(identity, framed(self, picture).content)

        def read(picture: Picture) -> Any:
            self.load(weights=False)
            picture = framed(self, picture)
            return self.pixels(picture.load()) if in_steps else picture.load()

        def compute(inputs: list[Any]) -> list[Entry]:
            images = self._encode_all(inputs) if in_steps else map(self.encode, inputs)
            return [{name: torch.as_tensor(value) for name, value in vars(one).items()} for one in images]

        return Filler(cache, "visual_tokens", key, read, compute, batch_size)

    def _from_entry(self, entry: Entry) -> EncodedImage:
        rows, columns = entry["grid"].tolist()
        parts = entry["tokens"], entry["features"], entry["attention"], entry["keys"]
        return EncodedImage(*parts, (rows, columns), overview=entry["overview"])

    def identity(self, method: str) -> str:
        """Return a digest of the code, weights and settings that decide the named method's result."""
        return digest(method, self._definition, self.fingerprint(), self.dtype, self._device.type)

    @cached_property
    def _definition(self) -> str:
        """A digest of the class's code, and of the settings that it adds to this one's."""
        kind = type(self)
        added = {
            f.name: getattr(self, f.name) for f in fields(self) if f.name not in Vlm.__dataclass_fields__
        }
        own = added if is_ours(kind.__module__) else describe([kind, added, attributes_of(self)])
        return digest(code_digest(kind), own)

    @property
    def title(self) -> str:
        """The model's name in a report. It holds no path."""
        return model_title(self)

    def embed_text(self, text: str) -> Tensor:
        """Return the decoder's own embeddings of a text, shape (tokens, width)."""
        return self._embed(self.processor.tokenizer(text, add_special_tokens=False).input_ids)

    def batch(self, prompts: Sequence[Prompt], answers: Sequence[str | None] | None = None) -> Batch:
        """Pack prompts into a decoder input. Any answers follow their prompts, and become the labels."""
        replies = [None] * len(prompts) if answers is None else answers
        pairs = zip(prompts, replies, strict=True)
        (thinning,) = {prompt.thinning for prompt in prompts}
        return Batch.of([self._opening(p) + self._closing(p, reply) for p, reply in pairs], thinning)

    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the decoder's output, shape (batch, length, width)."""
        hidden: Tensor = self.decoder(**batch.inputs()).last_hidden_state
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Map hidden states, shape (..., width), to scores over the vocabulary, shape (..., words)."""
        logits: Tensor = self.model.get_output_embeddings()(hidden)
        return logits

    def answer_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return each row's mean cross-entropy over its answer's tokens, shape (batch,)."""
        scored = labels[:, 1:] != IGNORED
        logits = self.logits(hidden[:, :-1][scored]).float()
        losses = nn.functional.cross_entropy(logits, labels[:, 1:][scored], reduction="none")
        return losses.new_zeros(scored.shape).masked_scatter(scored, losses).sum(dim=1) / scored.sum(dim=1)

    def loss(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> Tensor:
        """Return the differentiable loss of each answer, shape (batch,)."""
        batch = self.batch(prompts, answers)
        if batch.thinning is None:
            return self.answer_loss(self.hidden_states(batch), batch.labels)
        output = run_decoder(self.decoder, range(self.depth), batch)
        return self.answer_loss(self.decoder.norm(output.embeddings), output.labels)

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt]) -> list[str]:
        """Return the greedy answers to one batch of prompts."""
        if not prompts:
            return []
        (thinning,) = {prompt.thinning for prompt in prompts}
        decode = partial(decode_thinned, thinning) if thinning else decode_greedily
        answers = decode(
            self.decoder,
            self.logits,
            [self._opening(prompt) for prompt in prompts],
            [self._closing(prompt, None) for prompt in prompts],
            stop=self._stop_tokens,
            max_new_tokens=self.max_new_tokens,
        )
        return [self.processor.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in answers]

    def styled(self, answer: str) -> str:
        """Return an answer as the model would write it. Scores ignore style, so training should too."""
        return answer[:1].upper() + answer[1:]

    @property
    def image_start(self) -> int:
        """The number of prompt tokens that come before the image."""
        return len(self._before_image)

    def image_end(self, visual: VisualPrefix) -> int:
        """Return the length of the prompt up to the image's end, counting only the tokens that remain."""
        layout = self._layout_of(visual)
        return self.image_start + len(visual.tokens) + (int((layout.ids != VISUAL).sum()) if layout else 0)

    def cells_at(self, positions: Tensor, grid: Grid | None) -> Tensor:
        """Map visual tokens' position ids in the prompt back to their cells of the grid, on the CPU."""
        offsets, layout = positions.cpu() - self.image_start, self.layout(grid) if grid else None
        if layout:
            return layout.cells_at(offsets)
        return offsets if offsets.ndim == 1 else offsets[:, 0]

    def prompt_text(self, question: str) -> str:
        """Return the prompt for a question, with one image token for the whole image."""
        return self._template(self._tokenizer.escaped(question) + self.instruction)

    def question_tokens(self, question: str) -> int:
        """Return how many tokens of a question's prompt follow the image. `max_question_tokens` limits it."""
        return len(self._tokenizer.around_image(self.prompt_text(question))[1])

    @property
    def _stop_tokens(self) -> list[int]:
        stop = self.model.generation_config.eos_token_id
        stop = self.processor.tokenizer.eos_token_id if stop is None else stop
        return [stop] if isinstance(stop, int) else list(stop)

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.processor.tokenizer, self.config.image_token_id)

    @property
    def _embedder(self) -> PromptEmbedder:
        return PromptEmbedder(self._embed, self.width_at(0), self.position_axes)

    @cached_property
    def _before_image(self) -> list[int]:
        return self._tokenizer.around_image(self.prompt_text(""))[0]

    def _embed(self, ids: Sequence[int]) -> Tensor:
        tokens = torch.tensor(ids, dtype=torch.long, device=self._device)
        embeddings: Tensor = self.model.get_input_embeddings()(tokens)
        return embeddings

    @cached_property
    def _layouts(self) -> dict[Grid, TokenLayout | None]:
        return {}

    def _layout_of(self, visual: VisualPrefix) -> TokenLayout | None:
        if visual.grid and visual.grid not in self._layouts:
            self._layouts[visual.grid] = self.layout(visual.grid)
        return self._layouts[visual.grid] if visual.grid else None

    def _opening(self, prompt: Prompt) -> Segment:
        """Return the decoder's input up to the end of the image."""
        return self._embedder.opening(self._before_image, prompt.visual, self._layout_of(prompt.visual))

    def _closing(self, prompt: Prompt, answer: str | None) -> Segment:
        """Return the decoder's input after the image: the question, then any answer with its labels."""
        text = self.prompt_text(prompt.question)
        asked, limit = self._tokenizer.around_image(text)[1], self.max_question_tokens
        if len(asked) > limit:
            problem = f"The question '{prompt.question[:40]}...' makes {len(asked)} tokens, over the limit of"
            raise InputError(f"{problem} {limit}: shorten it or raise vlm.max_question_tokens.")
        reply = []
        if answer is not None:
            reply = [*self._tokenizer.answered(text, answer)[len(asked) :], self._stop_tokens[0]]
        image = self._layout_of(prompt.visual) or prompt.visual
        return self._embedder.closing(asked, reply, self.image_start + image.span)
