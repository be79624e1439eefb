"""A small data set and a pruner trained on it, which several test files share."""

import torch
from PIL import Image

from bodhi_exp.core.cache import Cache
from bodhi_exp.data.vqa.table import VqaTable
from bodhi_exp.sensitivity.head_data import FolderLabels
from bodhi_exp.tasks.base import Context
from bodhi_exp.tasks.train_dtp import train_dtp
from tests.vlm.tiny import noise_image, tiny_folder, tiny_vlm


def picture(seed):
    """Odd pictures have a red top left quarter, which stands for a person."""
    image = noise_image(seed, (8, 8)).resize((64, 64), Image.Resampling.NEAREST)
    if seed % 2:
        image.paste("red", (0, 0, 32, 32))
    return image


def context(folder, **options):
    return Context(folder, Cache(folder / "cache"), torch.device("cpu"), **options)


def make_data(folder, seeds=range(10)):
    rows = ["image,question,answer"]
    for seed in seeds:
        (path := folder / "labels" / ("person" if seed % 2 else "other") / f"{seed}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        picture(seed).save(path)
        rows += [
            f"{path.relative_to(folder)},{text},yes" for text in ("Is it <b>red</b>?", f"=What is {seed}?")
        ]
    (folder / "questions.csv").write_text("\n".join(rows))
    return VqaTable(root=str(folder / "questions.csv"), split="all"), FolderLabels(
        root=str(folder / "labels")
    )


def train(tmp_path_factory, run, data, kind="llava", dry=False, **options):
    encoders = {
        "text_encoder": tiny_folder(tmp_path_factory, "clip"),
        "patch_encoder": tiny_folder(tmp_path_factory, "dinov2"),
    }
    settings = {
        "epochs": 2,
        "borrowed_questions": 0,
        "off_topic": False,
        "oracle_ratios": [0.3, 0.7],
        **encoders,
        **options,
    }
    vlm = tiny_vlm(tmp_path_factory, kind, max_new_tokens=2)
    task = train_dtp(vlm=vlm, dataset=data[0], sensitivity_data=data[1], **settings)
    return task.dry_run(run) if dry else task.run(run)


def trained(tmp_path_factory):
    """Return the folder of a cross-fitted pruner for the small LLaVA, and its training questions."""
    folder = tmp_path_factory.getbasetemp() / "trained-pruner"
    data = make_data(folder)
    if not (folder / "checkpoint").exists():
        train(tmp_path_factory, context(folder), data, folds=2)
    return str(folder / "checkpoint"), data[0]
