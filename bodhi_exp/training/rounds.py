"""The bookkeeping messages that open a run and close a round."""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bodhi_exp.client.settings import differences
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.progress import console
from bodhi_exp.core.tensorfile import Tensors, stored
from bodhi_exp.training.adapters import new_weight
from bodhi_exp.training.channel import Channel, party_name
from bodhi_exp.training.checkpoints import History
from bodhi_exp.training.plan import Plan

_SHAPE = "shape/"


def greeting(plan: Plan, rounds: Sequence[int], adapters: Mapping[str, Tensor]) -> Tensors:
    """Return a client's first message: its settings, its saved rounds and its adapters' shapes.

    From the shapes the server draws the initial weights itself, so they need not be sent.
    """
    settings = torch.tensor(list(json.dumps(plan.settings).encode()), dtype=torch.uint8)
    shapes = {_SHAPE + name: torch.tensor(values.shape) for name, values in adapters.items()}
    return {"settings": settings, "rounds": torch.tensor(rounds), **shapes}


def start_of(plan: Plan, hello: Tensors) -> Tensors:
    """Return the weights with which the client that sent a greeting began the run."""
    shapes = {name.removeprefix(_SHAPE): v.tolist() for name, v in hello.items() if name.startswith(_SHAPE)}
    weights = {name: new_weight(name, shape, plan.seed) for name, shape in shapes.items()}
    weights |= stored(plan.pipeline.links.trained_by(server=False))
    given = plan.start.weights | plan.start.stages if plan.start else {}
    return {name: given.get(name, values) for name, values in weights.items()}


def last_common_round(plan: Plan, own: Sequence[int], greetings: Mapping[int, Tensors]) -> int:
    """Return the latest round that every party has saved. Raise if a client has other settings."""
    for rank, hello in greetings.items():
        changed = differences(json.loads(bytes(hello["settings"].tolist())), plan.settings)
        if changed:
            raise InputError(
                f"The {party_name(rank)} has other settings: {changed}. Run one command on every host."
            )
    return int(max(set(own).intersection(*(hello["rounds"].tolist() for hello in greetings.values()))))


def summary_of(reports: Sequence[Tensors], channel: Channel, seconds: float) -> dict[str, float]:
    """Return a round's figures from the clients' reports and the channel's byte counts, and reset those."""
    total = {name: sum(float(report[name]) for report in reports) for name in reports[0]}
    examples = total.pop("examples")
    row = {name: value / examples for name, value in total.items() if name != "samples"}
    for way, counts in (("up", channel.received), ("down", channel.sent)):
        row[f"bytes_{way}"] = counts.total()
        row[f"cut_bytes_{way}"] = counts["activations"] + counts["gradients"]
        counts.clear()
    return row | {"examples": examples, "seconds": seconds}


def announce(history: History, plan: Plan) -> None:
    """Print the latest round's loss and duration."""
    loss, seconds = history[-1]["loss"], history[-1]["seconds"]
    console.print(f"Round {len(history)} of {plan.schedule.rounds}: loss {loss:.4f}, {seconds:.1f} s")
