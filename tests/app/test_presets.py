"""Every job of every preset is built and checked, by the planner that a sweep starts with."""

import json
from functools import partial
from itertools import cycle

import pytest
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from PIL import Image

from bodhi_exp.app.config.builder import MISSING
from bodhi_exp.app.config.job import Job, build_job
from bodhi_exp.app.config.mistakes import composing
from bodhi_exp.app.config.overrides import expand, leaves
from bodhi_exp.app.config.sources import PRESETS, presets, read_config, register
from bodhi_exp.app.runner import Workspace
from bodhi_exp.app.sweeps import plan
from bodhi_exp.backbones.detr import Detr
from bodhi_exp.backbones.yolo import Yolo

# A preset with no `sized` value is the same at both sizes.
CASES = [
    (name, size)
    for name, preset in presets().items()
    for size in (("small", "full") if "${sized" in str(preset) else ("small",))
]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The values that a user must give, by their last name. The data is COCO, MOT and VQA-RAD, and fills ten folds."""
    root = tmp_path_factory.mktemp("stand_ins")
    names = [f"{number:06}.png" for number in range(1, 41)]
    for folder in ("val2017", "train/video/img1", "VQA_RAD Image Folder", "annotations", "checkpoint"):
        (root / folder).mkdir(parents=True)
    for number, name in enumerate(names):
        for folder in ("val2017", "train/video/img1", "VQA_RAD Image Folder"):
            Image.new("L", (8, 8), number).save(root / folder / name)
    images = [{"id": name, "file_name": name, "width": 8, "height": 8} for name in names]
    objects = [{"image_id": name, "category_id": 1, "bbox": [0, 0, 4, 4]} for name in names]
    coco = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "person"}]}
    (root / "annotations/instances_val2017.json").write_text(json.dumps(coco))
    (root / "train/video/gt.txt").write_text("1,1,1,1,4,4,1,1,1\n")
    asked = {"question": "Is it?", "answer": "yes", "answer_type": "CLOSED", "image_organ": "HEAD"}
    kinds = cycle(["freeform", "test_freeform"])
    scans = [asked | {"qid": name, "image_name": name, "phrase_type": next(kinds)} for name in names]
    (root / "VQA_RAD Dataset Public.json").write_text(json.dumps(scans))
    (root / "weights.pt").touch()
    return {"root": str(root), "checkpoint": str(root / "checkpoint"), "name": str(root / "weights.pt")}


def build_with(stand_ins, config, *arguments, **options):
    for name, value in leaves(OmegaConf.to_container(config)):
        if value == MISSING:
            OmegaConf.update(config, name, stand_ins[name.rpartition(".")[2]])
    return build_job(config, *arguments, **options)


@pytest.fixture(scope="module")
def planned(stand_ins, tmp_path_factory):
    """Return a function from a preset to its checked cells, with all that would read a model replaced."""
    register()
    workdir = f"workdir='{tmp_path_factory.mktemp('work')}'"
    with pytest.MonkeyPatch.context() as patch, composing() as compose:
        patch.setattr(plan, "build_job", partial(build_with, stand_ins))
        patch.setattr(Job, "key", property(lambda job: job.settings_key))
        for detector in (Detr, Yolo):
            patch.setattr(detector, "labels", lambda self: ["person"])
        patch.setattr("huggingface_hub.snapshot_download", lambda name, **_: pytest.fail(f"fetched {name}"))
        master, loader = compose([workdir]), GlobalHydra.instance().config_loader()

        def cells(name, size, *overrides):
            overrides = [f"experiment={name}", f"size={size}", workdir, *overrides]
            return plan.plan_grid(master, loader, overrides, axes_of(name, size), Workspace()).cells

        yield cells


def axes_of(name, size):
    """Return what a preset sweeps over, with only the last of its seeds and of its folds."""
    preset = OmegaConf.create(read_config(PRESETS / f"{name}.yaml") | {"size": size})
    axes = dict(OmegaConf.select(preset, "hydra.sweeper.params", default={}))
    for key in axes.keys() & {"seed", "dataset.fold"}:
        axes[key] = expand([], {key: axes[key]})[-1][0].partition("=")[2]
    return axes


@pytest.mark.parametrize(("name", "size"), CASES)
def test_every_job_of_a_preset_builds(planned, name, size):
    assert {cell.title: cell.failure[1] for cell in planned(name, size) if cell.failure} == {}


def test_one_bad_cell_among_sound_ones_is_found(planned):
    cells = planned("table4", "small", "epsilon=0.1,-1,0.01")
    assert [cell.varied for cell in cells if cell.failure] == [{"epsilon": "-1"}] and len(cells) == 3
