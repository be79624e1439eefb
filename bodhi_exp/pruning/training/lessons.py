"""Further questions for the student, which need no answers: borrowed ones, and off-topic ones."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.selection import cosines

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


def borrowed(images: Sequence[Sequence[Question]], looks: Tensor, count: int) -> list[list[Question]]:
    """Return for each image up to `count` questions about the images that look most like it.

    With one question an image, a student can score tokens by the image alone. These show it what a question changes.

    Args:
        images: Each image's questions.
        looks: A vector for each image.
    """
    centred, found = looks - looks.mean(dim=0), []
    for own, likeness in zip(images, cosines(centred), strict=True):
        asked, nearest = {q.text for q in own}, torch.argsort(-likeness, stable=True).tolist()
        others = (q for index in nearest for q in images[index][:2] if not (q.text in asked or asked.add(q.text)))
        found.append(list(islice(others, count)))
    return found
