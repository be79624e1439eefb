"""All that an attacker on sent features is given."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.attacks.effort import Budget, Effort
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import Restorer
from bodhi_exp.attacks.messages.sender import CommonGrid, Messages
from bodhi_exp.attacks.oracle import ClientOracle
from bodhi_exp.attacks.pixels.gradients import WhiteBox
from bodhi_exp.backbones.encoder import frame_of, padding_of
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import Colour, Grid
from bodhi_exp.data.images import upright_rgb
from bodhi_exp.data.pictures import Picture


def _as_request(picture: Request | Image.Image) -> Request:
    if isinstance(picture, Request):
        return picture
    if not isinstance(picture, Image.Image):
        raise InputError(f"query got a {type(picture).__name__}: give the view's pictures, or PIL images.")
    own = Picture.of(upright_rgb(picture))
    return Request.of_picture(own, f"query {own.content}")


@dataclass
class AttackerLog:
    """What an attacker says of itself in the report."""

    attacker: str = ""
    still_improving: bool = False

    def describe(self, attacker: str, still_improving: bool = False) -> None:
        """Complete the sentence "The attacker was ...", and say whether more effort would have found more."""
        self.attacker, self.still_improving = attacker, self.still_improving or still_improving


@dataclass(frozen=True, eq=False, kw_only=True)
class AttackerView:
    """The messages under attack, the attacker's own pictures, and a way to run the client on those.

    None of it leads to a victim's picture, label or random draws. The functions are closures, so that no attribute
    leads to the client either, whose seed decides the draws and whose cache holds the clean features.

    Args:
        intercepted: One message for each victim.
        public: The attacker's own pictures.
        labels: In a `LabelAttack`, each public picture's label.
        examples: There, each public picture's message, as a server reads it.
        gallery: In a `GalleryAttack`, the candidates.
        outlines: There, the cells of each candidate that are not painted grey, shape (candidates, cells).
        is_defended: Whether the client has a defence of any kind.
        padding: The colour with which the encoder pads a picture to a square, if it does.
        frame: The height and the width at which a user's own encoder takes pictures, or else the usual square.
        device: Where the encoder runs, and where an attacker should. The messages are on the CPU.
        restorer: Returns a map that undoes the mechanism and the codec, learned on `public`; None with neither.
        restored: Returns intercepted messages as far as that map restores them.
        can_query: Whether the client runs on other pictures than `public`. Stored features do not.
        white_box: Returns the undefended encoder with its gradients, or None if it gives none.
        budget: Returns what an effort pays for with this encoder.
        common_grid: Returns the grid to which every message is moved.
    """

    intercepted: Messages
    public: Sequence[Request]
    labels: Sequence[str] = ()
    examples: Messages = field(default_factory=lambda: Messages([]))
    gallery: Sequence[Request] = ()
    outlines: Tensor = field(default_factory=lambda: torch.empty(0))
    is_defended: bool
    padding: Colour | None
    frame: Grid
    device: torch.device
    restorer: Callable[[], Restorer | None]
    restored: Callable[[Iterable[Received]], list[Received]]
    can_query: bool
    white_box: Callable[[], WhiteBox | None]
    budget: Callable[[Effort], Budget]
    common_grid: Callable[[], CommonGrid]
    log: AttackerLog = field(default_factory=AttackerLog)
    _practise: Callable[[Iterable[Request], bool], Iterator[Received]]
    _run: Callable[[Sequence[Request], bool], Messages]
    _draws: Counter[tuple[str, bool]] = field(default_factory=Counter, init=False)

    @classmethod
    def of(
        cls, client: ClientOracle, undefended: ClientOracle, public: Sequence[Request], intercepted: Messages
    ) -> "AttackerView":
        """Return the view of an attacker that can run a client with its defence and without."""

        def practise(requests: Iterable[Request], stages: bool) -> Iterator[Received]:
            return (client if stages else client.bare or client).practise(public, requests)

        return cls(
            intercepted=intercepted.map(Received.copy),  # other attacks read the same messages
            public=tuple(public),
            is_defended=client.pipeline.is_defended,
            padding=padding_of(client.pipeline.encoder),
            frame=frame_of(client.pipeline.encoder),
            device=client.pipeline.encoder.device,
            restorer=lambda: client.restorer(public),
            restored=lambda messages: client.restored(public, messages),
            can_query=client.can_query,
            white_box=lambda: client.white_box,
            budget=lambda effort: client.budget(effort),
            common_grid=lambda: (client.bare or client).grid,
            _practise=practise,
            _run=lambda requests, defended: (client if defended else undefended).query(requests),
        )

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted(set(self.labels))

    def practise(
        self, pictures: Iterable[Request | Image.Image], *, stages: bool = True
    ) -> Iterator[Received]:
        """Yield training examples: each picture's message, as `restored` would leave it, but with its true cells.

        Args:
            stages: False runs the client without its mechanism and its codec.
        """
        return map(Received.copy, self._practise(map(_as_request, pictures), stages))

    def query(self, pictures: Iterable[Request | Image.Image], *, defended: bool = True) -> Messages:
        """Return the client's message for each picture. Its noise is new every time, and is never a victim's.

        Args:
            pictures: From `public` or `gallery`, or any PIL images.
            defended: False runs the client with no defence.
        """
        requests = []
        for request in map(_as_request, pictures):
            earlier = self._draws[request.noise_key, defended]
            self._draws[request.noise_key, defended] += 1
            if earlier:
                request = replace(request, noise_key=f"{request.noise_key} draw {earlier}")
            requests.append(request)
        return self._run(requests, defended).map(Received.copy)
