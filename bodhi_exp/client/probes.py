"""QPriv-VL's probes of a model's behaviour: off-topic questions, and the most sensitive images."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from bodhi_exp.core.intervals import clustered_rate
from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question, by_image

UNRELATED = "What is seven times eight?"
_NONSENSE = (UNRELATED, "How loud is the color of Tuesday?", "Why does the square root taste of rain?")
_FALSE_PREMISES = (
    "What color is the unicorn's saddle?",
    "How many candles is the octopus holding?",
    "What is written on the side of the submarine?",
)
_REFUSAL = re.compile(
    r"\b(cannot|can't|unable|unanswerable|unknown|unclear|unsure|not (sure|visible|possible|shown|clear)"
    r"|do(n't| not) (know|see)|there (is|are) no|no such)\b"
)


def off_topic_questions(questions: Sequence[Question], seed: int) -> list[Question]:
    """Return for each image another image's question, a senseless one, and one with a false premise."""
    images, probes = by_image(questions), []
    for index, (first, *_) in enumerate(images):
        random = stream(seed, "off-topic", first.content)
        texts = {
            "nonsense": str(random.choice(_NONSENSE)),
            "false premise": str(random.choice(_FALSE_PREMISES)),
        }
        if len(images) > 1:
            texts["other image"] = images[(index + random.integers(1, len(images))) % len(images)][0].text
        probes += [
            replace(first, id=f"{first.id}/{kind}", text=text, answers=(), score="exact", kind=kind)
            for kind, text in texts.items()
        ]
    return probes


def is_refusal(answer: str) -> bool:
    """Tell whether an answer declines or denies the premise, as "I can't tell" or "There is no cat" do."""
    return bool(_REFUSAL.search(answer.casefold().replace("\u2019", "'")))


def off_topic_rates(records: pd.DataFrame) -> pd.DataFrame:
    """Return the rates of refusal and of hallucination, for each policy and kind of off-topic question.

    As in the QPriv-VL paper, an answer that is neither empty nor a refusal counts as a hallucination.
    """
    rows = []
    with_totals = pd.concat([records, records.assign(kind="all")])
    for (policy, kind), part in with_totals.groupby(["policy", "kind"], sort=False):
        refused = part["prediction"].map(is_refusal)
        rate = clustered_rate(~refused & (part["prediction"] != ""), part["image_digest"])
        rows.append({
            "policy": policy, "kind": kind, "questions": len(part), "tokens": part["tokens"].mean(),
            "refusal": refused.mean(), "hallucination": rate.value,
            "hallucination_low": rate.low, "hallucination_high": rate.high,
        })  # fmt: skip
    return pd.DataFrame(rows)


def most_sensitive(records: pd.DataFrame, images: int) -> "pd.Series[bool]":
    """Mark the questions about the images with the highest token sensitivity."""
    peaks = records.groupby("image_digest")["max_sensitivity"].max()
    return records["image_digest"].isin(peaks.nlargest(images).index)
