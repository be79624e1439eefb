import math

import pytest
import torch

from bodhi_exp.backbones.contrastive import Clip, Siglip
from bodhi_exp.backbones.detr import Detr
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.sample import Sample
from bodhi_exp.sensitivity.annotations import Annotations
from bodhi_exp.sensitivity.base import Sensitivity, Subject
from bodhi_exp.sensitivity.concepts import Concepts
from bodhi_exp.sensitivity.detections import detection_scores


@pytest.fixture
def models(model_folder):
    classes = {"siglip": Siglip, "clip": Clip, "detr": Detr, "resnet": Timm}
    return {
        k: c(name=str(model_folder(k)), device="cpu", **({"size": 64} if k == "detr" else {}))
        for k, c in classes.items()
    }


def subject(backbone, tmp_path):
    photo, extractor = Sample().photos()[0], Extractor(backbone, Cache(tmp_path))
    return Subject(photo, next(extractor.features([photo])), extractor)


@pytest.mark.parametrize("audited", ["siglip", "clip", "detr", "resnet"])
def test_contract(models, tmp_path, audited):
    seen = subject(models[audited], tmp_path)
    sources = [Concepts(fallback=models["siglip"], method=method) for method in ("contrast", "cosine")]
    sources = [
        s.for_backbone(models[audited], ["person"]) for s in (*sources, Concepts(model=models["detr"]))
    ]
    for source in (*sources, Annotations()):
        scores = source.score(seen, ["person"])
        assert isinstance(source, Sensitivity)
        assert [s.shape for s in scores] == [layer.values.shape[:1] for layer in seen.features.layers]
        assert all(0 <= s.min() < s.max() <= 1 for s in scores)


def test_the_cosine_is_the_papers(models, tmp_path):
    backbone = models["siglip"]
    seen = subject(backbone, tmp_path)
    text = backbone.embed_text(["a photo of a car.", "a photo of a person."])
    patches = backbone.embed_patches(seen.features.layers[1].values)
    expected = torch.cosine_similarity(patches[:, None], text, dim=2).amax(dim=1)
    torch.testing.assert_close(2 * Concepts(method="cosine").score(seen, ["car", "person"])[1] - 1, expected)


def test_a_concept_that_the_detector_lacks_is_refused_with_the_nearest(models):
    with pytest.raises(InputError, match=r"no 'cars'\. Nearest: car"):
        Concepts().for_backbone(models["detr"], ["cars", "person"])
    with pytest.raises(InputError, match="no text tower"):
        Concepts().for_backbone(models["resnet"], ["person"])


def test_confidence_lands_on_the_right_box_and_class():
    boxes = torch.tensor([[0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1]])
    extras = {"boxes": boxes, "confidences": torch.tensor([[0.9, 0], [0, 0.7]])}
    scores = detection_scores(extras, ["Person", "car"], ["person"], (2, 2))
    assert scores.tolist() == pytest.approx([0.9 * math.exp(-4), 0.9, 0.9 * math.exp(-8), 0.9 * math.exp(-4)])
    assert not detection_scores({**extras, "confidences": torch.zeros(2, 2)}, ["a", "b"], ["a"], (2, 2)).any()
