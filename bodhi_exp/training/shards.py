"""Which questions are held out, which each client trains on, and in what order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.data.vqa.content import split_of


def hold_out(questions: Sequence[Question]) -> tuple[list[Question], list[Question]]:
    """Return the questions on four fifths of the images, and those on the others."""
    images = sorted({question.content for question in questions})
    require((len(images) > 1, "One image cannot be both trained on and held out: give two or more."))
    held = {image for image in images if split_of(image) == "test"}
    held = held if 1 < len(held) < len(images) else set(images[::5])
    return [q for q in questions if q.content not in held], [q for q in questions if q.content in held]


def _kind(image: Sequence[Question]) -> str:
    labels = [" ".join(q.attributes.values()) for q in image if q.attributes] or [q.kind for q in image]
    return Counter(labels).most_common(1)[0][0]


def deal(
    questions: Sequence[Question], clients: int, dirichlet: float | None, seed: int
) -> list[list[Question]]:
    """Return disjoint shards of whole images, none empty.

    With `dirichlet`, each kind of image (its attributes, else its usual kind of question) is divided in
    shares drawn from that distribution.
    """
    images = sorted(by_image(questions), key=lambda image: image[0].content)
    if clients > len(images):
        problem = f"paradigm.clients={clients} is more than the {len(images)} training images"
        raise InputError(f"{problem}: lower it, or add images.")
    rng = stream(seed, "shards")
    images = [images[index] for index in rng.permutation(len(images))]
    shards = [images[client::clients] for client in range(clients)]
    if dirichlet is not None:
        shards = [[] for _ in range(clients)]
        shares = defaultdict[str, np.ndarray](lambda: rng.dirichlet([dirichlet] * clients))
        for image in images:
            shards[rng.choice(clients, p=shares[_kind(image)])].append(image)
        for shard in shards:
            if not shard:
                shard.append(max(shards, key=len).pop())
    return [[question for image in shard for question in image] for shard in shards]


def with_other_images(questions: Sequence[Question], seed: int) -> list[Question]:
    """Give each question another question's photograph, as a control for what the image contributes."""
    photos = {question.content: question.photo for question in questions}
    require((len(photos) > 1, "task.shuffle_images needs two images or more in every client's shard."))
    order, rng = {content: index for index, content in enumerate(photos)}, stream(seed, "control")
    others = list(photos.values())
    return [
        replace(q, photo=others[(order[q.content] + rng.integers(1, len(others))) % len(others)])
        for q in questions
    ]


@lru_cache(maxsize=16)
def _epoch(seed: int, rank: int, size: int, epoch: int) -> list[int]:
    return [int(index) for index in stream(seed, "order", rank, epoch).permutation(size)]


def example(shard: Sequence[Question], seed: int, rank: int, number: int) -> Question:
    """Return a client's `number`th training example. Each pass over its shard has a new order."""
    epoch, place = divmod(number, len(shard))
    return shard[_epoch(seed, rank, len(shard), epoch)[place]]
