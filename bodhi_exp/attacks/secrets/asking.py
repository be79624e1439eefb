"""From a message back to visual tokens, of which a server can ask its own questions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import Restorer
from bodhi_exp.attacks.oracle import ClientOracle
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import squared_distances
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.vlm.sequences import VisualPrefix

Reading = Callable[[Received], VisualPrefix]


def with_holes(one: Received) -> VisualPrefix:
    """Return a message as the decoder's visual input, with each token at its own cell if that is known."""
    one = one.on(one.own_grid or one.grid)
    if one.cells is None or ((one.cells < -1).any() and not one.mask.all()):
        return closed_up(one)
    order = one.cells.argsort()
    return VisualPrefix(one.values[order], one.cells[order], len(one.mask), one.grid)


def closed_up(one: Received) -> VisualPrefix:
    """Return a message as the decoder's visual input, with the tokens in a row and no gaps between them."""
    return VisualPrefix.of(one.on(one.own_grid or one.grid).values)


def filled_in(one: Received) -> VisualPrefix:
    """Return a message as the decoder's visual input, with each empty cell given the mean token around it."""
    whole = with_holes(one)
    prefix, leading = whole.keep(whole.positions >= 0), whole.tokens[whole.positions < 0]
    if whole.grid is None or len(prefix.tokens) in (0, prefix.span):
        return whole
    tokens = (-squared_distances(whole.grid)[:, prefix.positions]).softmax(dim=1) @ prefix.tokens.float()
    filled = VisualPrefix.of(
        torch.cat([leading, tokens.index_copy(0, prefix.positions, prefix.tokens.float())])
    )
    return filled if len(leading) else replace(filled, grid=whole.grid)


def check_grid(scenario: Scenario) -> None:
    """Raise if the images have too many tokens for a server's questions."""
    grid = scenario.oracle.grid
    problem = f"The images have up to {grid.finest} tokens a side, and this attack reads up to 32"
    require((grid.folded == grid.finest, f"{problem}: lower vlm.max_tokens or vlm.tiles."))


@dataclass(frozen=True)
class AskingServer:
    """What a server with the decoder has, in place of an `AttackerView`: the client itself, and its stages' decoders.

    Args:
        tokens: At a cut, the same client without its decoder layers or its stages.
        sees_holes: Whether any intercepted message lacks some cells.
    """

    pipeline: VlmPipeline
    client: ClientOracle
    tokens: ClientOracle | None
    sees_holes: bool

    @classmethod
    def of(cls, scenario: Scenario) -> "AskingServer":
        """Return the server of a scenario, or raise if its images have too many tokens."""
        check_grid(scenario)
        client, tokens = scenario.oracle, None
        if scenario.vlm_pipeline.cut:
            uncut = replace(scenario.vlm_pipeline.without_stages(), cut=0)
            tokens = replace(scenario, pipeline=uncut, control=None).oracle
        holes = (one.cells is not None and not one.mask.all() for one in scenario.overheard(scenario.images))
        return cls(scenario.vlm_pipeline, client, tokens, any(holes))

    def restorer(self, public: Sequence[Request]) -> Restorer | None:
        """Return the map to the tokens before the stages and, at a cut, before the client's layers too."""
        if self.tokens is None:
            return self.client.restorer(public)
        return Restorer(self.client.query(public), self.tokens.query(public))


def readings(server: AskingServer, public: Sequence[Request]) -> Iterator[Reading]:
    """Yield each way to make a message the decoder's input: to undo the defence, and then to treat the holes.

    `public` are the attacker's own requests, from which it learns about the defence.
    """
    pipeline, restorer = server.pipeline, server.restorer(public)

    @torch.no_grad()
    def decoded(client: VlmPipeline, one: Received) -> Received:
        values = client.links.tokens.decode(one.values.to(pipeline.vlm.device), torch.float32)
        return replace(one, values=values.cpu())

    own = server.client.query(public[:1])
    routes: list[Callable[[Received], Received]] = []
    width, stages = pipeline.vlm.width_at(0), pipeline.stages
    if not pipeline.cut and decoded(pipeline, own[0]).values.shape[1] == width:
        routes.append(partial(decoded, pipeline))
        if isinstance(stages.mechanism, Noise):  # an attacker has a denoiser, whether or not the server does
            routes.append(
                partial(decoded, replace(pipeline, stages=replace(stages, denoise=not stages.denoise)))
            )
    if restorer:
        routes.append(lambda one: restorer.restored(restorer.unordered(one)))
    for route in routes:
        for fill in (with_holes, closed_up, filled_in) if server.sees_holes else (with_holes,):
            yield _chained(route, fill)


def _chained(route: Callable[[Received], Received], fill: Reading) -> Reading:
    return lambda one: fill(route(one))
