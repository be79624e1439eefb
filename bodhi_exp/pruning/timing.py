"""What each step of one question costs, with no cache and no batch."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.encoders import Store, encoded_image
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix


def step_milliseconds(pruner: Pruner, questions: Sequence[Question]) -> dict[str, float]:
    """Return each step's median over the questions, after one more that warms the models up.

    Every step ends with its result on the CPU, so a GPU needs no synchronising.
    """
    times = defaultdict(list)

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times[step].append(1000 * (time.perf_counter() - start))

    vlm, policy = pruner.vlm, pruner.policy
    for question in [*questions[:1], *questions]:
        view = replace(pruner.view(question.photo, question.text), store=Store())
        with timed("vision_encoder"):
            tokens = encoded_image(vlm, view.store, view.picture).tokens
        if isinstance(policy, Trained):
            with timed("sensitivity_encoder"):
                policy.encoders(vlm.device).patches(view.store, view.picture)
            with timed("question_encoder"):
                policy.encoders(vlm.device).question(view.store, view.question)
        with timed("selection"):
            selection = policy.select(view)
        with timed("blanking_and_encoding" if policy.stage == "before" else "gathering"):
            prompt = pruner.apply(view, selection).prompt
        with timed("decoder"):
            vlm.generate([prompt])
        with timed("decoder_unpruned"):
            vlm.generate([Prompt(VisualPrefix.of(tokens), question.text)])
    return {step: median(values[1:]) for step, values in times.items()}
