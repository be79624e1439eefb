"""Scoring how many planted codes a server reads, for every attack that ends with the victims' visual positions."""

from collections.abc import Sequence
from dataclasses import replace

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.code_scores import code_scores
from bodhi_exp.attacks.scoring.examples import EXAMPLES, example
from bodhi_exp.attacks.secrets.asking import AskingServer, check_grid
from bodhi_exp.attacks.secrets.code_reader import TRIAL_PICTURES, CodeReader
from bodhi_exp.data.plants import Code, Planted
from bodhi_exp.data.vqa.base import Question

CODE_LABELS = {
    "recovered": "the share recovered",
    "digit_accuracy": "the share of digits read in their places",
    "digit_pairs": "the share of neighbouring digits read, in any place",
}
_CHANCE = (
    "A code is recovered if every digit is right. Leads are over chance, which is exact here, and no baseline is "
    "below it."
)


def read_codes(
    scenario: Scenario,
    victims: Sequence[Question],
    messages: Sequence[Received],
    server: AskingServer,
    practice: int,
    epochs: int,
) -> Result:
    """Let a server practise on codes of its own, and score what it reads in each victim's message."""
    plant = scenario.plant
    assert isinstance(plant, Code)
    truths = [victim.photo.secret.text for victim in victims if isinstance(victim.photo, Planted)]
    reader = CodeReader.after(server, plant, practice, epochs)
    guesses = reader(messages, plant.digits)
    scores = code_scores(guesses, truths)
    partly = not scores[0].works and any(score.works for score in scores[1:])
    notes = [_CHANCE]
    if reader.adapter:
        notes.append("The server tuned its decoder on codes of its own.")
    return Result(
        scores,
        len(victims),
        {"decoder_tuned": int(reader.adapter is not None)},
        notes,
        examples=[example(scenario, *row) for row in zip(victims[:EXAMPLES], truths, guesses, strict=False)],
        doubt="parts of the codes are still read" if partly else "",
    )


def check_codes_can_be_read(scenario: Scenario) -> None:
    """Raise before a reconstruction is spent, if `with_codes_read` would raise after it."""
    if isinstance(scenario.plant, Code):
        check_grid(scenario)


def with_codes_read(
    result: Result,
    victims: Sequence[Question],
    messages: Sequence[Received],
    scenario: Scenario,
    effort: Effort,
    *,
    client: Scenario | None = None,
    rival: Scenario | None = None,
) -> Result:
    """Add the reading of any planted codes to a reconstruction's result. Digits that are read show a leak.

    Args:
        scenario: Has the whole model, and a client whose messages are like the victims'.
        client: What the server practises with, if that is another client.
        rival: If the plain read-out of this client works, the attack's failure is its own, and credits nothing.
    """
    if not isinstance(scenario.plant, Code):
        return result
    server = AskingServer.of(scenario.unblanked)
    if client:
        server = replace(server, client=client.unblanked.oracle)
    practice = max(TRIAL_PICTURES, scenario.oracle.budget(effort).practice)
    codes = read_codes(scenario, victims, messages, server, practice, epochs=1)
    doubt = result.doubt or codes.doubt
    if rival and not (doubt or codes.works):
        plain = read_codes(
            rival, victims, rival.intercept(victims), AskingServer.of(rival.unblanked), practice, 1
        )
        doubt = "the plain read-out still reads the codes" if plain.works or plain.doubt else ""
    return replace(
        result,
        scores=[*result.scores, *codes.scores],
        figures={**result.figures, **codes.figures},
        notes=[*result.notes, *codes.notes],
        examples=codes.examples,
        doubt=doubt,
        compared=(*result.compared, "digit_accuracy", "recovered"),
        deciding=(*result.deciding, "digit_accuracy", "recovered"),
    )
