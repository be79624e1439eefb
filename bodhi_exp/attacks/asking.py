"""From a message back to visual tokens, of which a server can ask its own questions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from bodhi_exp.attacks.received import Received
from bodhi_exp.attacks.restoration import Restorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.geometry import squared_distances
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.vlm.sequences import VisualPrefix

Reading = Callable[[Received], VisualPrefix]


def with_holes(one: Received) -> VisualPrefix:
    """Leave each token at its cell, if that is known."""
    if one.cells is None or (one.cells < -1).any():
        return closed_up(one)
    order = one.cells.argsort()
    return VisualPrefix(one.values[order], one.cells[order], len(one.mask))


def closed_up(one: Received) -> VisualPrefix:
    return VisualPrefix.of(one.values)


def filled_in(one: Received) -> VisualPrefix:
    """Give each empty cell the mean of the tokens around it."""
    whole = with_holes(one)
    prefix, leading = whole.keep(whole.positions >= 0), whole.tokens[whole.positions < 0]
    if len(prefix.tokens) in (0, prefix.span):
        return whole
    tokens = (-squared_distances(one.grid)[:, prefix.positions]).softmax(dim=1) @ prefix.tokens.float()
    return VisualPrefix.of(
        torch.cat([leading, tokens.index_copy(0, prefix.positions, prefix.tokens.float())])
    )


def restorer_of_tokens(scenario: Scenario, public: Sequence[Request]) -> Restorer | None:
    """Return the map to the tokens before the stages and, at a cut, before the client's layers too."""
    if not scenario.pipeline.cut:
        return scenario.restorer(public)
    bare = replace(scenario, pipeline=replace(scenario.pipeline.without_stages(), cut=0), control=None)
    return Restorer(scenario.query(public), bare.query(public))


def readings(scenario: Scenario, public: Sequence[Request]) -> Iterator[Reading]:
    """Yield every way to undo the defence with every way to treat the holes. `public` is to learn from."""
    pipeline, restorer = scenario.pipeline, restorer_of_tokens(scenario, public)

    @torch.no_grad()
    def decoded(server: Pipeline, one: Received) -> Received:
        values = server.links.tokens.decode(one.values.to(pipeline.vlm.device), torch.float32)
        return replace(one, values=values.cpu())

    own = scenario.query(public[:1])
    routes: list[Callable[[Received], Received]] = []
    width, stages = pipeline.vlm.config.text_config.hidden_size, pipeline.stages
    if not pipeline.cut and decoded(pipeline, own[0]).values.shape[1] == width:
        routes.append(partial(decoded, pipeline))
        if isinstance(stages.mechanism, Noise):  # an attacker has a denoiser, whether or not the server does
            routes.append(
                partial(decoded, replace(pipeline, stages=replace(stages, denoise=not stages.denoise)))
            )
    if restorer:
        routes.append(lambda one: restorer.restored(restorer.unordered(one)))
    has_holes = any(
        one.cells is not None and not one.mask.all() for one in scenario.overheard(scenario.images)
    )
    for route in routes:
        for fill in (with_holes, closed_up, filled_in) if has_holes else (with_holes,):
            yield _chained(route, fill)


def _chained(route: Callable[[Received], Received], fill: Reading) -> Reading:
    return lambda one: fill(route(one))
