"""What the tasks on questions share."""

from collections.abc import Mapping, Sequence

import torch

from bodhi_exp.core.errors import require
from bodhi_exp.core.hub import locate, weight_files
from bodhi_exp.data.vqa.base import Question, QuestionSource, Split
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Metric, Outcome
from bodhi_exp.vlm.base import Vlm

# The libraries, the features held in memory, and one batch.
_OVERHEAD_GB = 2.0


def questions_of(dataset: QuestionSource, purpose: Split) -> list[Question]:
    remedy = "choose one such as dataset=vqav2, or dataset=vqa_table for your own"
    require((isinstance(dataset, QuestionSource), f"This task needs a data set of questions: {remedy}."))
    return dataset.questions(purpose)


def data_counts(dataset: QuestionSource, purpose: Split, questions: Sequence[Question]) -> dict[str, int]:
    return {
        "questions": len(questions),
        "images": len({q.content for q in questions}),
        **dataset.counts(purpose),
    }


def dry_run(
    metrics: Mapping[str, Metric], vlm: Vlm, encoders: Sequence[str], *, copies: int = 1, extra_gb: float = 0
) -> Outcome:
    """Estimate the memory that a run needs, with so many copies of the model, without loading any weights."""
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        parameters = AutoModelForImageTextToText.from_config(vlm.config).num_parameters()
    size = copies * parameters * getattr(torch, vlm.dtype).itemsize
    size += sum(file.stat().st_size for name in encoders for file in weight_files(locate(name)))
    memory = round(size / 1e9 + _OVERHEAD_GB + extra_gb, 1)
    page = Page(
        "Dry run", [f"The settings and the data are usable. The run needs about {memory} GB of memory."]
    )
    return Outcome(
        {**metrics, "estimated_memory_gb": memory}, page, ["questions", "images", "estimated_memory_gb"]
    )
