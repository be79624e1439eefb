"""What the sections share: the device, a clock, and the models and photographs, each made once."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.gpu.models import parameter_count, save_random
from benchmarks.gpu.sizes import Sizes
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.table import VqaTable
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.loading import Dtype
from bodhi_exp.vlm.smolvlm import SmolVlm

CPU = torch.device("cpu")
_ANSWER_TOKENS = 4  # as many as a trained model's short answers have. A random model never stops by itself
# Bytes for each of LLaVA's parameters: two for the weights, and the rest for activations or checkpoints.
_GPU_BYTES, _DISK_BYTES = 7, 3.5


@dataclass(frozen=True)
class Workspace:
    """`folder` is temporary, and takes all that is written."""

    device: torch.device
    sizes: Sizes
    folder: Path

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def seconds(self, work: Callable[[], object]) -> float:
        """Time one run, until the device has finished it."""
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def median_seconds(self, work: Callable[[], object]) -> float:
        """Time several runs, after one in which kernels are loaded."""
        work()
        return statistics.median(self.seconds(work) for _ in range(self.sizes.repeats))

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def model(self, model: str) -> str:
        """Return the folder of a random model, such as "SigLIP"."""
        if not (folder := self.folder / model).exists():
            save_random(model, self.sizes, folder, self.device)
        return str(folder)

    def vlm(self, model: str, dtype: Dtype | None = None, device: torch.device | None = None) -> Vlm:
        """Return a VLM that has loaded nothing, by default in its usual precision and on the device."""
        kind = SmolVlm if model == "SmolVLM" else Llava
        vlm = kind(name=self.model(model), dtype=dtype or kind.dtype, max_new_tokens=_ANSWER_TOKENS)
        return vlm.to(device or self.device)

    @cached_property
    def llava_lacks(self) -> str:
        """What the whole LLaVA needs and this machine does not have; empty if there is room."""
        count = parameter_count("LLaVA", self.sizes)
        if self.device.type == "cuda" and torch.cuda.mem_get_info(self.device)[0] < count * _GPU_BYTES:
            return f"it needs {count * _GPU_BYTES / 1e9:.0f} GB free on the GPU"
        if shutil.disk_usage(self.folder).free < count * _DISK_BYTES:
            return f"it needs {count * _DISK_BYTES / 1e9:.0f} GB free in {self.folder.parent} (set TMPDIR)"
        return ""

    @cached_property
    def photos(self) -> list[Photo]:
        """JPEG files with shapes and grain, so that they take about as long to decode as photographs do."""
        photos, (width, height) = [], self.sizes.photo_size
        for number in range(self.sizes.photos):
            rng = stream(0, "photo", number)
            shapes = Image.fromarray(rng.integers(32, 224, (6, 8, 3), dtype=np.uint8)).resize((width, height))
            grain = rng.integers(24, size=(height, width, 3), dtype=np.uint8)
            place = self.labelled_folder if number < self.sizes.vlm_photos else self.folder / "unlabelled"
            path = place / ("person" if number % 2 else "other") / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(shapes) + grain).save(path, quality=95)
            photos.append(Photo(path.name, path))
        return photos

    @property
    def labelled_folder(self) -> Path:
        """Holds the photographs that have questions, under `person` and `other`."""
        return self.folder / "labelled"

    @cached_property
    def table(self) -> VqaTable:
        rows = ["image,question,answer"]
        for number, photo in enumerate(self.photos[: self.sizes.vlm_photos]):
            rows.append(f"{photo.source!s},Are there {number} people in the picture?,{number % 2}")
            rows.append(
                f"{photo.source!s},How many of the {number} chairs at the table are red?,{number % 5}"
            )
        (path := self.folder / "questions.csv").write_text("\n".join(rows), encoding="utf-8")
        return VqaTable(root=str(path), split="all")

    @property
    def questions(self) -> list[Question]:
        return self.table.questions()
