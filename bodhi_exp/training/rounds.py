"""The bookkeeping messages that open a run and close a round."""

import json
from collections.abc import Mapping, Sequence

import torch

from bodhi_exp.client.settings import differences
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import console
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.training.channel import Channel, party_name
from bodhi_exp.training.checkpoints import History
from bodhi_exp.training.plan import Plan


def greeting(plan: Plan, rounds: Sequence[int]) -> Tensors:
    settings = list(json.dumps(plan.settings).encode())
    return {"settings": torch.tensor(settings, dtype=torch.uint8), "rounds": torch.tensor(rounds)}


def last_common_round(plan: Plan, own: Sequence[int], greetings: Mapping[int, Tensors]) -> int:
    for rank, hello in greetings.items():
        changed = differences(json.loads(bytes(hello["settings"].tolist())), plan.settings)
        require(
            (
                not changed,
                f"The {party_name(rank)} has other settings: {changed}. Run one command on every host.",
            )
        )
    return int(max(set(own).intersection(*(hello["rounds"].tolist() for hello in greetings.values()))))


def summary_of(reports: Sequence[Tensors], channel: Channel, seconds: float) -> dict[str, float]:
    """Return a round's figures from the clients' reports and the server's counts, which start again."""
    total = {name: sum(float(report[name]) for report in reports) for name in reports[0]}
    row = {
        name: value / total["examples"]
        for name, value in total.items()
        if name not in ("examples", "samples")
    }
    for way, counts in (("up", channel.received), ("down", channel.sent)):
        row[f"bytes_{way}"] = counts.total()
        row[f"cut_bytes_{way}"] = counts["activations"] + counts["gradients"]
        counts.clear()
    return row | {"examples": total["examples"], "seconds": seconds}


def announce(history: History, plan: Plan) -> None:
    row = history[-1]
    console.print(
        f"Round {len(history)} of {plan.schedule.rounds}: loss {row['loss']:.4f}, {row['seconds']:.1f} s"
    )
