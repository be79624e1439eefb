import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from bodhi_exp.backbones.encoder import padding_of
from bodhi_exp.core.geometry import to_pixels
from bodhi_exp.data.photos import Photo
from bodhi_exp.pruning.baselines import Uniform
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.training.paradigms import Split
from tests.training.small import questions, trained
from tests.vlm.tiny import noise_image, tiny_vlm


@pytest.mark.parametrize("kind", ["smolvlm", "deep"])
@pytest.mark.parametrize("stage", ["before", "after"])
def test_with_blanking_the_bytes_sent_do_not_depend_on_the_blanked_pixels(
    tmp_path_factory, tmp_path, kind, stage
):
    vlm, policy, (question,) = tiny_vlm(tmp_path_factory, kind), Uniform(stage=stage), questions(1)
    first = np.array(noise_image(0, (101, 75)))  # a size that the cells do not divide
    mask = Pruner(policy, vlm)(Image.fromarray(first), "?").mask
    rows = 101 if padding_of(vlm) else 75  # with padding, the picture lies in the middle of a square
    kept = to_pixels(mask, vlm.grid, (rows, 101))[(rows - 75) // 2 :][:75]
    sent = []
    for number, pixels in enumerate(
        [first, np.where(kept[..., None], first, np.array(noise_image(1, (101, 75))))]
    ):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        data, folder = [replace(question, photo=Photo("a.png", file.getvalue()))], tmp_path / str(number)
        trained(vlm, folder, Split(clients=1), policy=policy, data=data, record=True, steps=2, rounds=1)
        sent.append([path.read_bytes() for path in sorted(folder.glob("recording/server/*/*"))])
    assert len(sent[0]) == 8 and (sent[0] == sent[1]) == (stage == "before")
