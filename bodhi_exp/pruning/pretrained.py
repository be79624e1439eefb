"""A trained pruner in front of the user's own model."""

from pathlib import Path
from typing import Any, Literal

from bodhi_exp.core.constraints import NonNegative, checked
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.pruning.base import Budget
from bodhi_exp.pruning.dtp import Bonus, Dtp
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.qwen_vl import QwenVl
from bodhi_exp.vlm.smolvlm import SmolVlm


@checked
def load_pruner(
    checkpoint: str | Path,
    model: Any = None,
    *,
    budget: Budget | None = Dtp.budget,
    alpha: NonNegative = Dtp.alpha,
    beta: NonNegative = Dtp.beta,
    bonus: Bonus = Dtp.bonus,
    stage: Literal["after", "before"] = "after",
    device: str = "auto",
) -> Pruner:
    """Return the pruner that `task=train_dtp` made, in front of its model.

    `pruner.answer(image, question)` answers from the kept tokens; `pruner(image, question)` returns them.

    Args:
        model: A loaded transformers model, with or without peft adapters, or a name or a folder. By
            default, the one that the pruner was trained for. Other base weights are refused.
        budget: The share of the tokens to keep on average, or None for what the predictor asks for.
        bonus: What a token gains for differing from those kept, as `pruning.bonus` says.
        stage: "before" also blanks the dropped regions before the vision encoder.
        device: Where to load the model. A loaded one stays where it is.
    """
    policy = Dtp(checkpoint=str(checkpoint), budget=budget, alpha=alpha, beta=beta, bonus=bonus, stage=stage)
    made = policy.trained.description
    kinds = {kind.model_type: kind for kind in (SmolVlm, Llava, QwenVl)}
    require(one_of("The pruner's model type", made.vlm_type, kinds))
    if model is None or isinstance(model, str | Path):
        vlm = kinds[made.vlm_type](name=str(model or made.vlm.name)).to(choose_device(device))
    else:
        vlm = kinds[made.vlm_type].around(model)
    vars(vlm).update(vlm.recorded_input(made.training))  # the prompt and the geometry of its training
    return Pruner(policy, vlm)
