"""The paradigms: which party holds which decoder layers. A cut at n lies after the first n layers."""

from dataclasses import dataclass, replace
from typing import ClassVar

from bodhi_exp.client.rounding import Bits
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.constraints import Checked, Count, Positive
from bodhi_exp.core.errors import InputError


@dataclass(frozen=True)
class LayerRanges:
    """The division of a decoder's `depth` layers into ranges, by up to two cuts.

    With cuts, the server has the middle range and the client the others. With none, one party has all.
    """

    depth: int
    cuts: tuple[int, ...] = ()

    @property
    def front(self) -> range:
        """The layers before the first cut: all of them if there is no cut."""
        return range(self.cuts[0] if self.cuts else self.depth)

    @property
    def middle(self) -> range:
        """The server's layers: from the first cut to the second, or to the end. Empty with no cut."""
        return range(self.front.stop, self.tail.start)

    @property
    def tail(self) -> range:
        """The client's layers after the second cut. Empty with fewer cuts."""
        return range(self.cuts[1] if len(self.cuts) == 2 else self.depth, self.depth)

    @property
    def server_has_head(self) -> bool:
        """Whether a server behind a cut computes the loss, and so must be sent the answers."""
        return len(self.cuts) == 1


@dataclass(frozen=True, kw_only=True)
class Paradigm(Checked):
    """A way to divide the model and its training between clients and a server.

    Args:
        dirichlet: Skew the clients' shares of each kind of image; smaller is more skewed. None is IID.
        exact: Freeze LoRA's A, which all clients share, so that the mean of B is the mean update.
        adapter_bits: Send the adapters' changes in so many bits a value, both ways. None sends float32.
        average_every: Rounds from one average to the next. The last round always ends in one.
    """

    clients: Count = 5
    dirichlet: Positive | None = None
    exact: bool = False
    adapter_bits: Bits | None = None
    average_every: Count = 1

    name: ClassVar[str]
    has_server: ClassVar[bool] = True  # does fine-tuning run one as a party of its own?

    @property
    def client_ranks(self) -> range:
        """The ranks of the parties that train on questions, counted from 1."""
        return range(1, 1 + (self.clients if self.has_server else 1))

    @property
    def averages(self) -> bool:
        """Whether the clients send their adapters to the server to be averaged."""
        return self.has_server

    def layout(self, depth: int) -> LayerRanges:
        """Return where a decoder of `depth` layers is cut, or raise if the cuts do not fit it."""
        return LayerRanges(depth)

    def client(self, pipeline: VlmPipeline) -> VlmPipeline:
        """Return the pipeline, checked, with the cut at which this paradigm's clients send."""
        layout = self.layout(pipeline.vlm.depth)
        cut = layout.cuts[0] if layout.cuts else 0
        placed = replace(pipeline, cut=cut, sends_labels=layout.server_has_head)
        placed.check()
        return placed


@dataclass(frozen=True, kw_only=True)
class Centralized(Paradigm):
    """The decoder is not cut: one server holds all of it, and is sent the visual tokens and the text.

    Fine-tuning simulates that in one process, so no bytes cross a channel and none are counted.
    """

    clients: int = 1

    name = "centralized"
    has_server = False


@dataclass(frozen=True, kw_only=True)
class Federated(Paradigm):
    """Each client trains the whole decoder on its own data, and a server averages their adapters."""

    name = "federated"


@dataclass(frozen=True, kw_only=True)
class Divided(Paradigm):
    """A paradigm that cuts the decoder between the clients and a server.

    `per_client` leaves each client its own adapters, unaveraged, as the QPriv-VL paper does.
    """

    per_client: bool = False

    @property
    def averages(self) -> bool:
        return not self.per_client


@dataclass(frozen=True, kw_only=True)
class Split(Divided):
    """Split learning: the server has the head and the layers after `cut`, by default half the depth."""

    cut: int | None = None

    name = "split"

    def layout(self, depth: int) -> LayerRanges:
        cut = depth // 2 if self.cut is None else self.cut
        if not 0 < cut < depth:
            problem = f"paradigm.cut={cut} leaves a party none of the decoder's {depth} layers"
            raise InputError(f"{problem}: give 1 to {depth - 1}.")
        return LayerRanges(depth, (cut,))


@dataclass(frozen=True, kw_only=True)
class UShaped(Divided):
    """U-shaped split learning: the server has only the middle layers, and the client keeps the head.

    By default the cuts lie at a quarter and at three quarters of the depth.
    """

    cut: int | None = None
    second_cut: int | None = None

    name = "u_shaped"

    def layout(self, depth: int) -> LayerRanges:
        quarter = max(1, (depth + 2) // 4)
        first = quarter if self.cut is None else self.cut
        second = max(depth - quarter, min(first + 1, depth)) if self.second_cut is None else self.second_cut
        if not 0 < first < second <= depth:
            problem = f"paradigm.cut={first} and paradigm.second_cut={second} do not divide the decoder's"
            raise InputError(f"{problem} {depth} layers: give 0 < cut < second_cut <= {depth}.")
        return LayerRanges(depth, (first, second))
