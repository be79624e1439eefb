"""Questions whose words differ from image to image."""

from dataclasses import replace

from bodhi_exp.core.streams import stream


def worded(questions):
    """Give each question random words of its own, which no baseline can guess."""

    def word(rng):
        return "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), rng.integers(2, 5)))

    streams = [stream(0, "words", question.id) for question in questions]
    return [
        replace(question, text=f"Is {word(rng)} {word(rng)}?", answers=(word(rng),))
        for question, rng in zip(questions, streams, strict=True)
    ]
