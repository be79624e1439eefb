"""A VLM on the device, in each precision, against float32 on the CPU."""

from collections.abc import Iterator
from typing import get_args

import torch
from torch import Tensor

from benchmarks.gpu.results import TOLERANCES, Check, Result, relative_error
from benchmarks.gpu.workspace import CPU, Workspace
from bodhi_exp.core.cache import Cache
from bodhi_exp.pruning.training.teacher import Teacher, importance
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.loading import Dtype
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix


def _outputs(space: Workspace, vlm: Vlm) -> dict[str, Tensor]:
    """Ask two questions in one batch. One image has lost tokens, so there is padding and there are gaps."""
    questions = space.questions[:2]
    tokens = vlm.encode(questions[0].photo.load()).tokens
    whole = VisualPrefix.of(tokens)
    visuals = whole, whole.keep(torch.arange(0, len(tokens), 3))
    prompts = [Prompt(visual, question.text) for visual, question in zip(visuals, questions, strict=True)]
    answers = [question.answer for question in questions]
    with torch.no_grad():
        batch = vlm.batch(prompts, answers)
        logits = vlm.logits(vlm.hidden_states(batch)[batch.attention_mask.bool() & ~batch.is_visual])
    return {"visual tokens": tokens, "logits": logits} | {
        f"{teacher} teacher": torch.cat(importance(vlm, Cache(), prompts, answers, teacher))
        for teacher in get_args(Teacher)
    }


def measure(space: Workspace) -> Iterator[Result]:
    for model in ("SmolVLM", "LLaVA with 2 layers"):
        expected = _outputs(space, space.vlm(model, "float32", CPU))
        for dtype in get_args(Dtype):
            for part, found in _outputs(space, space.vlm(model, dtype)).items():
                error = relative_error(found, expected[part])
                yield Check(f"{model} in {dtype}, error of the {part}", error, TOLERANCES[dtype])
