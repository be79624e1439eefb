"""Training the Dynamic Threshold Predictor (DTP) as `task=train_dtp` does, and pruning with the result."""

from collections.abc import Iterator
from typing import Any

import torch

import bodhi_exp
from benchmarks.gpu.results import TOLERANCES, Check, Figure, Result, relative_error
from benchmarks.gpu.workspace import Workspace
from bodhi_exp.core.cache import Cache
from bodhi_exp.sensitivity.head_data import FolderLabels
from bodhi_exp.tasks.base import Context
from bodhi_exp.tasks.train_dtp import train_dtp


def measure(space: Workspace) -> Iterator[Result]:
    folder, vlm, questions = space.new_folder(), space.vlm("SmolVLM"), space.questions
    encoders: dict[str, Any] = {"text_encoder": space.model("SigLIP"), "patch_encoder": space.model("DINOv2")}

    def train(seed: int) -> None:
        context = Context(folder / str(seed), Cache(folder / "cache"), space.device, seed)
        context.folder.mkdir()
        labels = FolderLabels(root=str(space.labelled_folder))
        train_dtp(vlm=vlm, dataset=space.table, sensitivity_data=labels, **encoders).run(context)

    # With another seed, all that the frozen models gave comes from the cache.
    cold, warm = space.seconds(lambda: train(0)), space.seconds(lambda: train(1))
    detail = f"{warm:.3g} s again with another seed, which trains only the head and the student, on the CPU"
    yield Figure(f"DTP training for SmolVLM on {len(questions)} questions", cold, "s", detail)

    def signals(device: str) -> torch.Tensor:
        pruner = bodhi_exp.load_pruner(folder / "0" / "checkpoint", device=device)
        found = pruner(questions[0].photo, questions[0].text).signals
        assert found
        return torch.cat([found.sensitivity, found.utility])

    error = relative_error(signals(str(space.device)), signals("cpu"))
    yield Check("The trained pruner, error of the tokens' scores", error, TOLERANCES["float16"])
