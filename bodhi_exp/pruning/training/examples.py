"""The pruner's training examples: each image's own questions, borrowed ones, and off-topic ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle

import torch
from torch import Tensor

from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.pruning.network import MAX_RATIO
from bodhi_exp.pruning.selection import cosines
from bodhi_exp.pruning.training.teacher import teacher_targets

# None is among the probe's questions, by which the result is measured.
OFF_TOPIC = (
    "What is the capital of Peru?", "Who wrote Hamlet?", "When did the Second World War end?",
    "How many days are in a leap year?", "What is the boiling point of water?", "How far away is the moon?",
    "What is twelve plus thirty?", "Is nine a prime number?", "What is half of ninety?",
    "How many grams make a kilogram?", "Can you solve 3x + 4 = 19?", "What is the derivative of sine?",
    "How do you say thank you in French?", "What is the opposite of generous?", "How do you spell necessary?",
    "What does ephemeral mean?", "What rhymes with orange?", "Which language has the most speakers?",
    "How are you today?", "What is your name?", "Can you tell me a joke?", "Do you have feelings?",
    "Write a poem about autumn.", "Should I change my job?", "How can I sleep better?", "What should I read next?",
    "How do I reverse a list in Python?", "What is inflation?", "How do vaccines work?", "Why do we dream?",
    "Who invented the telephone?", "What is the meaning of life?", "Where was Mozart born?",
    "Which planet is the largest?", "Are whales mammals?", "What year did Rome fall?", "Will it snow next winter?",
    "How heavy is an idea?", "What does silence smell like?", "Is happiness taller than March?",
    "How many thoughts fit in a whisper?", "Where does yesterday keep its numbers?", "What shape is jealousy?",
    "Why is the alphabet so hungry?", "Does gravity prefer vowels?", "Which is faster, never or maybe?",
    "Hello!", "asdf qwerty zxcv",
)  # fmt: skip


@dataclass(frozen=True)
class BorrowedQuestion:
    """Another image's `question`, asked of `image`, which one of its own questions stands for.

    `shares` is each visual token's share of the decoder's attention for it, shape (n,).
    """

    image: Question
    question: Question
    shares: Tensor


@dataclass(frozen=True)
class TrainingExample:
    """The training targets for the question `text` about `image`; NaN where there is none.

    `utility` has shape (n,). `ratio` is the teacher's share of tokens to drop, and `oracle` the oracle's.
    """

    image: Question
    text: str
    utility: Tensor
    ratio: float = math.nan
    oracle: float = math.nan


def own_examples(questions: Sequence[Question], shares: Tensor, oracle: Tensor) -> list[TrainingExample]:
    """Return an example per question, from the teacher's shares, (questions, n), and the oracle's ratios."""
    utilities, ratios = teacher_targets(shares)
    rows = zip(questions, utilities, ratios.tolist(), oracle.tolist(), strict=True)
    return [TrainingExample(question, question.text, *targets) for question, *targets in rows]


def borrowed_examples(borrowed: Sequence[BorrowedQuestion]) -> list[TrainingExample]:
    """Return an example per borrowed question, with no ratio, since the image may not answer it."""
    if not borrowed:
        return []
    utilities, _ = teacher_targets(torch.stack([one.shares for one in borrowed]))
    return [
        TrainingExample(one.image, one.question.text, u) for one, u in zip(borrowed, utilities, strict=True)
    ]


def off_topic_examples(questions: Sequence[Question], tokens: int, seed: int) -> list[TrainingExample]:
    """Return an off-topic example for each image, which teaches the highest ratio and no mask."""
    texts = [OFF_TOPIC[index] for index in stream(seed, "off topic").permutation(len(OFF_TOPIC))]
    unknown = torch.full((tokens,), math.nan)
    return [
        TrainingExample(own[0], text, unknown, MAX_RATIO)
        for own, text in zip(by_image(questions), cycle(texts))
    ]


def questions_to_borrow(
    images: Sequence[Sequence[Question]], features: Tensor, count: int
) -> list[list[Question]]:
    """Return for each image up to `count` questions about the images that look most like it.

    With one question an image, the network could score tokens by the image alone. These show it what a
    question changes.

    Args:
        images: Each image's questions.
        features: Each image's mean feature, shape (images, width).
    """
    found = []
    for own, likeness in zip(images, cosines(features - features.mean(dim=0)), strict=True):
        nearest_first = torch.argsort(-likeness, stable=True).tolist()
        asked, chosen = {question.text for question in own}, dict[str, Question]()
        for question in chain.from_iterable(images[other][:2] for other in nearest_first):
            if len(chosen) == count:
                break
            if question.text not in asked:
                chosen.setdefault(question.text, question)
        found.append(list(chosen.values()))
    return found
