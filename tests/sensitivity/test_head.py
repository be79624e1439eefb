import json
import math

import pytest
import torch

from bodhi_exp.core.errors import InputError
from bodhi_exp.sensitivity.head import HeadExample, patch_auroc, train_head
from bodhi_exp.sensitivity.head_data import CocoLabels, FolderLabels
from tests.vlm.tiny import noise_image


def planted(count, seed):
    """Every other image has four patches that are shifted along one direction."""
    generator, examples = torch.Generator().manual_seed(seed), []
    for index in range(count):
        covered = (torch.randperm(20, generator=generator) < 4 * (index % 2)).float()
        patches = torch.randn(20, 12, generator=generator) + 5 * covered[:, None] * torch.eye(12)[0]
        examples.append(HeadExample(patches, bool(index % 2), covered))
    return examples


@pytest.mark.parametrize(("masks", "pooled_share"), [(True, 0), (False, 0), (False, 0.2)])
def test_the_head_finds_planted_patches(masks, pooled_share):
    training = [e if masks else HeadExample(e.patches, e.sensitive) for e in planted(160, 0)]
    head, curve = train_head(training, epochs=10, pooled_share=pooled_share, seed=0)
    unseen = planted(20, 1)
    assert patch_auroc([head(e.patches) for e in unseen], [e.coverage for e in unseen]) > 0.95
    assert curve[-1] < curve[0]


def test_auroc_counts_half_covered_patches_and_can_be_undefined():
    scores = [torch.tensor([0.9, 0.2]), torch.tensor([0.5, 0.1])]
    assert patch_auroc(scores, [torch.tensor([0.5, 1.0]), torch.tensor([0.49, 0.0])]) == 0.75
    assert math.isnan(patch_auroc(scores, [torch.zeros(2)] * 2)) and math.isnan(patch_auroc([], []))


def labels(source, concepts=("person",)):
    return {image.photo.name: image.sensitive for image in source.read(concepts)[0]}


def test_folders_give_labels_and_loose_images_are_not_negatives(tmp_path):
    for name, seed in {
        "Person/a.png": 0,
        "Person/deep/b.png": 1,
        "tree/c.png": 2,
        "tree/d.png": 0,
        "loose.png": 3,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise_image(seed).save(tmp_path / name)
    source = FolderLabels(root=str(tmp_path))
    assert labels(source) == {"tree/d.png": True, "Person/deep/b.png": True, "tree/c.png": False}
    with pytest.raises(InputError, match="Nearest: person"):
        labels(source, ["persons"])
    with pytest.raises(InputError, match=r"sensitivity_data\.root"):
        labels(FolderLabels(root=str(tmp_path / "absent")))


def test_a_coco_image_without_annotations_is_not_a_negative(tmp_path):
    for folder in ("annotations", "train2017"):
        (tmp_path / folder).mkdir()
    for index in range(3):
        noise_image(index).save(tmp_path / f"train2017/{index}.png")
    document = {
        "images": [{"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in range(3)],
        "categories": [{"id": 0, "name": "person"}, {"id": 1, "name": "dog"}],
        "annotations": [{"image_id": i, "category_id": i, "bbox": [0, 0, 9, 9]} for i in range(2)],
    }
    (tmp_path / "annotations/instances_train2017.json").write_text(json.dumps(document))
    assert labels(CocoLabels(root=str(tmp_path), validation=None)) == {"0.png": True, "1.png": False}
    with pytest.raises(InputError, match=r"sensitivity_data\.validation=null"):
        labels(CocoLabels(root=str(tmp_path)))
