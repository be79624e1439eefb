"""What the client's work costs for one question, with no cache and no batch."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from statistics import median

import torch

from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.pruner import prune


@torch.no_grad()
def step_milliseconds(pipeline: VlmPipeline, questions: Sequence[Question]) -> dict[str, float]:
    """Return each step's median milliseconds over the questions, after one that warms the models up.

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
        with timed("redaction") if pipeline.redaction else nullcontext():
            view = replace(pipeline, cache=Cache()).view(Picture.of(question.photo), question.text)
        with timed("vision_encoder"):
            vlm.encoded(view.picture, view.store)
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
            vlm.generate([prune(KeepAll(), view).prompt])
    return {step: median(values[1:]) for step, values in times.items()}


@torch.no_grad()
def client_seconds(pipeline: Pipeline, questions: Sequence[Question]) -> float:
    """Return the median seconds from an image to its message: CPU time, or on a GPU wall-clock time."""
    clock, times = time.process_time if pipeline.encoder.device.type == "cpu" else time.perf_counter, []
    for question in [*questions[:1], *questions]:
        cold = replace(pipeline, cache=Cache())
        cold.fit()
        start = clock()
        cold.send([Request.of(question)]).message.parts["values"].cpu()
        times.append(clock() - start)
    return median(times[1:]) if questions else math.nan
