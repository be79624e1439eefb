"""An attacker's own copy of the client, which it can run on any picture that it has."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bodhi_exp.attacks.effort import BUDGETS, Budget, Effort
from bodhi_exp.attacks.messages.made_up import made_up_pairs
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import MOSTLY, ROWS, Restorer
from bodhi_exp.attacks.messages.sender import CommonGrid, Messages, Sender
from bodhi_exp.attacks.pixels.gradients import WhiteBox, examine
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import batches

_BATCH = 32


def as_own(request: Request) -> Request:
    """Return a request for an attacker's own picture, where a concept with no annotation counts as absent."""

    def mask(concepts: Sequence[str]) -> NDArray[np.bool_]:
        masks = [request.picture.mask([concept]) for concept in concepts]
        known = [one for one in masks if one is not None]
        return np.asarray(np.any(known, axis=0)) if known else np.zeros((1, 1), dtype=bool)

    return replace(request, picture=replace(request.picture, mask=mask))


@dataclass(frozen=True, eq=False)
class ClientOracle:
    """Runs the client for an attacker, and never with a victim's random draws. It holds no victim's picture or label.

    Args:
        reserved: A digest of each name under which a victim's noise is drawn.
        bare: The same client without its mechanism and its codec, if it has either.
    """

    sender: Sender
    grid: CommonGrid
    reserved: frozenset[str]
    bare: "ClientOracle | None"
    _restorers: dict[str, Restorer] = field(default_factory=dict)

    @property
    def pipeline(self) -> Pipeline:
        """The client itself, for an attacker that needs its model or its stages."""
        return self.sender.pipeline

    @property
    def can_query(self) -> bool:
        """Whether it runs on any picture. Stored features know only the data set's."""
        return not isinstance(self.pipeline.encoder, StoredFeatures)

    @cached_property
    def _examined(self) -> tuple[WhiteBox | None, float]:
        return examine(self.pipeline.encoder) if self.can_query else (None, 0.0)

    @property
    def white_box(self) -> WhiteBox | None:
        """The encoder with its gradients, if it has them and its tokens are what is sent."""
        return self._examined[0] if self.pipeline.sends_tokens else None

    def budget(self, effort: Effort) -> Budget:
        """Return what an effort pays for with this encoder."""
        return BUDGETS[effort].for_encoder(self._examined[1])

    def budget_share(self, effort: Effort) -> float:
        """Return the share of an effort's passes that this encoder is given."""
        return BUDGETS[effort].share_for(self._examined[1])

    def _own(self, request: Request) -> Request:
        """A victim's draws are named after its image, so such a name is changed."""
        image = request.noise_key.partition(" ")[0]
        if self.pipeline.stages.are_on and digest(image) in self.reserved:
            request = replace(request, noise_key=f"attacker {request.noise_key}")
        return as_own(request)

    def query(self, requests: Sequence[Request], *, keep: bool = True) -> Messages:
        """Return the client's message for each request, with its cells even if those are not sent."""
        return self.sender.own(list(map(self._own, requests)), keep=keep).map(self.grid.move)

    def restorer(self, public: Sequence[Request]) -> Restorer | None:
        """Learn on public images to undo the mechanism and the codec. None if the client has neither."""
        if self.bare is None:
            return None
        key = digest([request.noise_key for request in public])
        if key not in self._restorers:
            own, bare = list[Received](), list[Received]()
            for some in batches(public, _BATCH):
                own += self.query(some)
                bare += self.bare.query(some)
                if sum(len(one.values) for one in own) >= 2 * ROWS:  # it would learn from no more
                    break
            requests = list(map(self._own, public[: len(own)]))
            made_up = list(made_up_pairs(self.pipeline, requests, own, bare))
            self._restorers[key] = Restorer(own, bare, made_up)
        return self._restorers[key]

    def practise(self, public: Sequence[Request], requests: Iterable[Request]) -> Iterator[Received]:
        """Yield the message for each request with its true cells, as far as the map from `public` restores it."""
        restorer = self.restorer(public)
        for some in batches(requests, _BATCH):
            own = self.query(some, keep=False)
            if restorer and restorer.displaced and self.bare:
                own = own.map(restorer.in_order, self.bare.query(some, keep=False))
            yield from map(restorer.restored, own) if restorer and restorer.share >= MOSTLY else own

    def restored(self, public: Sequence[Request], intercepted: Iterable[Received]) -> list[Received]:
        """Return the victims' messages, as far as the same map restores them."""
        restorer = self.restorer(public)
        if restorer is None:
            return list(intercepted)
        theirs = map(restorer.unordered, intercepted)
        return list(map(restorer.restored, theirs) if restorer.share >= MOSTLY else theirs)
