"""What DTP costs, and batched evaluation beside the stock `generate`, with SmolVLM on the built-in questions."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch

from benchmarks.common import Row
from bodhi_exp.client.timing import step_milliseconds
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.data.vqa.sample import VqaSample
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Dtp
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.sensitivity.head_data import CocoLabels
from bodhi_exp.tasks.base import Context
from bodhi_exp.tasks.train_dtp import train_dtp
from bodhi_exp.vlm.answers import Answerer
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.loading import Dtype
from bodhi_exp.vlm.smolvlm import SmolVlm


def stock(vlm: Vlm, question: Question) -> tuple[str, float]:
    """Return the answer and the seconds that it takes with transformers alone."""
    start = time.perf_counter()
    content = [{"type": "image"}, {"type": "text", "text": question.text + vlm.instruction}]
    text = vlm.processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = vlm.processor(
        text=text, images=[question.photo.load()], do_image_splitting=False, return_tensors="pt"
    )
    ids = vlm.model.generate(**inputs, max_new_tokens=vlm.max_new_tokens, do_sample=False)
    answer = vlm.processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()
    return answer, time.perf_counter() - start


def batched(policy: Policy, vlm: Vlm, cache: Cache, questions: list[Question]) -> tuple[list[str], float]:
    """Return the answers and the seconds per question, with features from disk and no cached answer."""
    pruner = Pruner(policy, vlm, cache.with_memory())
    start = time.perf_counter()
    answers = Answerer(vlm, Cache())([pruner(question.photo, question.text).prompt for question in questions])
    return [answer.text for answer in answers], (time.perf_counter() - start) / len(questions)


def measure(dtype: Dtype = "float32", cache_folder: Path | None = None) -> Iterator[Row]:
    vlm, dataset = SmolVlm(dtype=dtype), VqaSample()
    questions = dataset.questions()
    timed = [group[0] for group in by_image(questions)[:5]]
    with tempfile.TemporaryDirectory() as folder:
        context = Context(Path(folder), Cache(cache_folder or Path(folder) / "cache"), torch.device("cpu"))
        train_dtp(vlm=vlm, dataset=dataset, sensitivity_data=CocoLabels()).run(context)
        policy = Dtp(checkpoint=folder, budget=0.4)
        steps = step_milliseconds(VlmPipeline(vlm, policy), timed)
        expected, seconds = zip(*(stock(vlm, question) for question in timed), strict=True)
        answers, unpruned = batched(KeepAll(), vlm, context.cache, questions)
        pruned = batched(policy, vlm, context.cache, questions)[1]

    detail = ", ".join(f"{step.replace('_', ' ')} {value:.1f} ms" for step, value in steps.items())
    share = 100 * steps["selection"] / steps["decoder"]
    yield Row(
        "DTP and its selection, in % of the pruned decoder's answer", share, 2, False, f"{dtype}: {detail}"
    )
    same = sum(answers[questions.index(q)] == answer for q, answer in zip(timed, expected, strict=True))
    detail = (
        f"{dtype}, per question: stock {mean(seconds):.3f} s with its encoder, batched {unpruned:.3f} s, "
        f"batched with DTP {pruned:.3f} s; {same} of {len(timed)} answers equal"
    )
    yield Row(
        "Unpruned batches from cached features, times the stock speed",
        mean(seconds) / unpruned,
        5,
        True,
        detail,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--cache", type=Path, help="a cache folder, to train the predictor only once")
    arguments = parser.parse_args()
    rows = list(measure(arguments.dtype, arguments.cache))
    for row in rows:
        print(f"{'met   ' if row.met else 'MISSED'} {row.work}: {row.value:.3g} ({row.detail})")
    sys.exit(not all(row.met for row in rows))
