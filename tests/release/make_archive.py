"""Store what a release writes, so that later ones can be tested against it.

    python -m tests.release.make_archive COMMIT EMPTY_FOLDER

The release is taken from git and run as a program. MLflow records absolute paths and the host, so use a
folder and a host with neutral names, such as /release under `unshare --uts`. Then add the commit to
`RELEASES` in conftest.py.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from tests import small_models
from tests.release.commands import RUNS, SAVED, SWEEP
from tests.training.small import questions
from tests.vlm import tiny

HERE = Path(__file__).parent


def write_models(folder):
    for name, kind in {"llava": "deep", "clip": "clip", "dinov2": "dinov2"}.items():
        torch.manual_seed(0)
        for part in tiny.MAKERS[kind]():
            part.save_pretrained(folder / name)
    small_models.MAKERS["siglip"](folder / "siglip")


def write_data(root):
    """Half of the expected answers are the model's own, so that accuracy can tell right from wrong."""
    from bodhi_exp.pruning.baselines import KeepAll
    from bodhi_exp.pruning.pruner import Pruner
    from bodhi_exp.vlm.llava import Llava

    vlm = Llava(name=str(root / "models/llava"), dtype="float32", instruction="", max_new_tokens=2)
    rows = ["image,question,answer"]
    for number, question in enumerate(questions(12, each=2)):
        name = f"labels/{'person' if number // 2 % 2 else 'other'}/{question.photo.name}"
        (path := root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(question.photo.source)
        own = Pruner(KeepAll(), vlm).answer(question.photo, question.text)
        usable = re.search("[A-Za-z]", own) and not re.search(r'[,"\x00-\x1f]', own)
        rows.append(f"{name},{question.text},{own if usable else question.answer}")
    (root / "data/questions.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")


def main(commit, root):
    write_models(root / "models")
    write_data(root)
    with tempfile.TemporaryDirectory(dir=root) as name:
        source = Path(name)
        packed = subprocess.run(
            ["git", "archive", commit], cwd=HERE.parents[1], check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", source], input=packed.stdout, check=True)
        commands = [[*overrides, f"hydra.run.dir=runs/{run}"] for run, overrides in RUNS.items()]
        commands.append([*SWEEP, "hydra.sweep.dir=runs/sweep"])
        for arguments in [*([source / "run.py", *command] for command in commands), ["-c", SAVED]]:
            subprocess.run(
                [sys.executable, *arguments],
                cwd=root,
                env=os.environ | {"PYTHONPATH": name, "OMP_NUM_THREADS": "1"},
                check=True,
            )
        for folder in ("conf", "experiments"):
            shutil.copytree(source / folder, root / folder)
        (root / "docs").mkdir()
        for page in (source / "README.md", *source.glob("docs/*.md")):
            shutil.copy(page, root / "docs")
        shutil.copytree(source / "docs/reference", root / "docs/reference")
    shutil.rmtree(root / "outputs/cache")
    for picture in [
        *root.glob("runs/**/*.html"),
        *root.glob("outputs/**/*.html"),
        *root.glob("runs/**/*.png"),
    ]:
        if "data" not in picture.parts[len(root.parts) :] and picture.parent.name != "audit":
            picture.unlink()  # nothing reads them back, and they are most of the size
    (root / "origin.json").write_text(json.dumps({"commit": commit, "root": str(root)}))
    with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
        archive.add(root, ".")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
