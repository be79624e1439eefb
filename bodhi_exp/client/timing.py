"""What each step of pruning costs for one question, with no cache and no batch."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import torch

from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.pruner import prune
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix


@torch.no_grad()
def step_milliseconds(pipeline: Pipeline, questions: Sequence[Question]) -> dict[str, float]:
    """Return each step's median over the questions, after one more that warms the models up.

    Every step ends with its result on the CPU, so a GPU needs no synchronising.
    """
    times = defaultdict(list)

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times[step].append(1000 * (time.perf_counter() - start))

    vlm, policy = pipeline.vlm, pipeline.policy
    for question in [*questions[:1], *questions]:
        view = replace(pipeline.view(Picture.of(question.photo), question.text), store=Cache())
        with timed("vision_encoder"):
            tokens = view.encoded.tokens
        if isinstance(policy, Trained):
            with timed("sensitivity_encoder"):
                policy.encoders(vlm.device).patches(view.store, view.picture)
            with timed("question_encoder"):
                policy.encoders(vlm.device).question(view.store, view.question)
        with timed("selection"):
            selection = policy.select(view)
        with timed("blanking_and_encoding" if policy.stage == "before" else "gathering"):
            prompt = prune(policy, view, selection).prompt
        with timed("decoder"):
            vlm.generate([prompt])
        with timed("decoder_unpruned"):
            vlm.generate([Prompt(VisualPrefix.of(tokens), question.text)])
    return {step: median(values[1:]) for step, values in times.items()}
