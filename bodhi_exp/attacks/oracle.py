"""An attacker's own copy of the client, which it can run on any picture that it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from bodhi_exp.attacks.messages.made_up import made_up_pairs
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import MOSTLY, ROWS, Restorer
from bodhi_exp.attacks.messages.sender import CommonGrid, Sender
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import batches

_BATCH = 32


def as_own(request: Request) -> Request:
    """Return a request for an attacker's own picture, where a concept with no annotation counts as absent."""

    def mask(concepts: Sequence[str]) -> NDArray[np.bool_]:
        known = [one for concept in concepts if (one := request.picture.mask([concept])) is not None]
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

    def _own(self, request: Request) -> Request:
        """A victim's draws are named after its image, so such a name is changed."""
        image = request.noise_key.partition(" ")[0]
        if self.pipeline.stages.are_on and digest(image) in self.reserved:
            request = replace(request, noise_key=f"attacker {request.noise_key}")
        return as_own(request)

    def query(self, requests: Sequence[Request]) -> list[Received]:
        """Return the client's message for each request, with its cells even if those are not sent."""
        return list(self.sender.own(list(map(self._own, requests))).map(self.grid.move))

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

    def undo_stages(
        self, public: Sequence[Request], intercepted: Sequence[Received]
    ) -> tuple[list[Received], list[Received]]:
        """Return the public images' messages and the victims', with the stages undone as far as is possible."""
        own, restorer = self.query(public), self.restorer(public)
        if restorer is None or self.bare is None:
            return own, list(intercepted)
        own = list(map(restorer.in_order, own, self.bare.query(public)))
        theirs = list(map(restorer.unordered, intercepted))
        if restorer.share < MOSTLY:
            return own, theirs
        return list(map(restorer.restored, own)), list(map(restorer.restored, theirs))
