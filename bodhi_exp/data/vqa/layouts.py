"""The well-known ways to nest questions in a record: conversations, and several questions under one image.

- `conversations` with `from` and `value`, `messages` with `role` and `content`, or `texts` with `user` and
  `assistant`. Each exchange is one question, without <image> and LLaVA's short-answer instruction.
- `qas` or `qa_pairs` under each image, as in Visual Genome and Visual7W.

A table also reads a list under `data` or `questions`, records by their ids, A-OKVQA's `direct_answers`, and
ChartQA's `query` and `label`. `image_id` or `image_filename` may name the image.
"""

import re
from collections.abc import Iterator
from typing import Any

from bodhi_exp.core.errors import require
from bodhi_exp.data.vqa.records import Record

DIALOGUES = ("conversations", "conversation", "messages", "texts")
NESTED = ("qas", "qa_pairs")

_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant")
# LLaVA's mixture appends its instruction to short-answer questions, as `vlm.instruction` will again.
_MARKUP = re.compile(r"<image>|Answer the question using a single word or phrase\.\s*$")


def _said(turn: Record) -> tuple[str, list[Any]]:
    """Return a turn's words, and the images that it holds."""
    content = turn.raw("value", "content")
    if not isinstance(content, list):
        return turn.optional("value", "content"), []
    parts = [Record.of(turn.place, part) for part in content]
    images = [part.raw("image", "path") for part in parts]
    return " ".join(part.optional("text") for part in parts), list(filter(None, images))


def _exchanges(place: str, turns: list[Any]) -> Iterator[dict[str, Any]]:
    question, images = None, list[Any]()
    for turn in (Record.of(place, turn) for turn in turns):
        speaker, (words, shown) = turn.label("from", "role"), _said(turn)
        images += shown
        if not speaker:  # one record holds both sides
            question, words = turn.text("user"), turn.optional("assistant")
        known = speaker in ("", "system", *_ASKERS, *_ANSWERERS)
        require((known, f"{place} has a turn from '{speaker}': call the speakers human and gpt."))
        if speaker in _ASKERS:
            require((question is None, f"{place} has two questions in a row: answer the first."))
            question = words
        elif speaker != "system":
            require((question is not None, f"{place} has an answer to no question: check its turns."))
            exchange = {"question": _MARKUP.sub(" ", question or ""), "answers": [words]}
            yield exchange | ({"images": list(images)} if images else {})
            question = None
    require((question is None, f"{place} has no answer to its last question: fill it in, or remove it."))


def flattened(record: Record) -> list[Record]:
    """Return a record for each question. Each keeps the fields of the record that held it."""
    turns = record.raw(*DIALOGUES)
    inner = list(_exchanges(record.place, turns)) if isinstance(turns, list) else record.raw(*NESTED)
    if not isinstance(inner, list):
        return [record]
    shared, name = dict(record.values), record.optional("id")
    if turns is None and name:  # Visual Genome's is the image's
        shared.setdefault("imageid", name)
    records = []
    for number, item in enumerate(inner, start=1):
        own = Record.of(f"{record.place}, question {number}", item)
        numbered = {"id": f"{name}-{number}"} if name and len(inner) > 1 else {}
        records.append(Record(own.place, {**shared, **numbered, **own.values}))
    return records
