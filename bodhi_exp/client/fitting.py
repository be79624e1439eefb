"""Fitting a client's links on public images."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from bodhi_exp.backbones.encoder import Encoder, encode_ahead
from bodhi_exp.client.link import Examples, Link
from bodhi_exp.client.stages import Links, Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.progress import track
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import NEUTRAL
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix


def _activations(vlm: Vlm, cut: int, link: Link, tokens: Tensor, site: Site) -> Tensor:
    """Return what reaches the cut for an image's tokens and a neutral question, shape (positions, width)."""
    prefix = VisualPrefix.of(link.decode(link(tokens, site).values, tokens.dtype))
    prompt = Prompt(replace(prefix, grid=site.grid) if prefix.span == len(tokens) else prefix, NEUTRAL)
    return run_layers(vlm, range(cut), vlm.batch([prompt])).unpadded()


@torch.no_grad()
def fit_links(stages: Stages, encoder: Encoder, store: Cache, *, cut: int, seed: int) -> Links:
    """Return new links for a client that runs `cut` decoder layers, fitted on the stages' public images.

    The images are not pruned, and the model must have no adapter attached, so that every task gets the same
    links.
    """
    links, device = stages.unfitted(has_cut=bool(cut)), encoder.device

    @cache
    def pictures() -> list[Picture]:
        usual = stages.public.pictures()
        wanted = stages.codec.public_pictures(*encoder.encoded(usual[0], store).tokens.shape)
        return stages.public.pictures(wanted) if wanted > len(usual) else usual

    def tokens() -> Examples:
        encode_ahead(encoder, pictures(), store)
        for number, picture in enumerate(track(pictures(), "Reading public images", len(pictures()))):
            image = encoder.encoded(picture, store)
            yield (
                image.tokens,
                Site(seed, f"public {number}", grid=image.grid, rank=image.rank, shape=image.shape),
            )

    activations: dict[str, Tensor] = {}

    def at_cut() -> Examples:
        assert isinstance(encoder, Vlm)
        for values, site in tokens():
            if site.sample not in activations:
                activations[site.sample] = _activations(encoder, cut, links.tokens, values.to(device), site)
            yield activations[site.sample], Site(seed, site.sample)

    links.tokens.fit(tokens, device, decodes=isinstance(encoder, Vlm))
    links.cut.fit(at_cut, device, decodes=True, at_cut=True)
    return links
