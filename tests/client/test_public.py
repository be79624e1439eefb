"""The public pictures on which a projection is fitted."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from PIL import Image

from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.client.codecs import Codec, Pca
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.public import PublicImages
from bodhi_exp.client.stages import Stages
from bodhi_exp.data.pictures import Picture
from bodhi_exp.mechanisms.base import Site


@dataclass(frozen=True)
class Thumbnail:
    """An encoder with one token for a picture: its pixels, at a small size."""

    seen: set = field(default_factory=set)
    title, device = "thumbnail", torch.device("cpu")

    def encoded(self, picture, cache):
        self.seen.add(picture.content)
        pixels = np.asarray(picture.load().resize((2, 2)), np.float32) / 255
        return EncodedImage.of(torch.from_numpy(pixels).reshape(1, -1), (1, 1))


@pytest.mark.parametrize(
    ("codec", "pictures"), [(Codec(bits=3), 32), (Pca(tokens_per_channel=0), 32), (Pca(), 16 * 12)], ids=str
)
def test_only_a_projection_pays_for_more_pictures(codec, pictures):
    Pipeline(encoder := Thumbnail(), stages=Stages(codec=codec)).fit()
    assert len(encoder.seen) == pictures


def test_the_default_projection_keeps_more_of_other_photographs(real_data):
    paths = sorted((real_data / "coco/val2017").glob("*.jpg"))
    pictures = [Picture.of(Image.open(path).convert("RGB")) for path in paths]
    tokens = torch.cat([Thumbnail().encoded(picture, None).tokens for picture in pictures])

    def error(codec):
        link = Pipeline(Thumbnail(), stages=Stages(codec=codec)).links.tokens
        return (link.decode(link(tokens, Site(0, "held out")).values, tokens.dtype) - tokens).square().sum()

    codec = Pca(components=6)
    assert error(codec) < error(replace(codec, tokens_per_channel=0))


def test_a_folder_is_made_up_from_its_own_pictures_to_a_limit(tmp_path):
    for level in (0, 255):
        Image.new("L", (1, 3), level).save(tmp_path / f"{level}.png")
    pictures = PublicImages(str(tmp_path)).pictures(10**6)
    assert sorted(np.mean(picture.load()) for picture in pictures) == [0] * 256 + [255] * 256
