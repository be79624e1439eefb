"""Loading frozen transformers models."""

import copy
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, cast

import torch

from bodhi_exp.core.constraints import check_fields
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.hub import loading, locate, settings_folder, weights_digest

Dtype = Literal["float32", "bfloat16", "float16"]

_LOADING = threading.Lock()  # images are read on several threads, and the first of them loads the processor


def load_weights(kind: Any, name: str, dtype: str, **options: Any) -> Any:
    """Load a frozen transformers model, refusing the random weights that would replace missing ones."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    with loading(name):
        model, report = kind.from_pretrained(
            locate(name), dtype=getattr(torch, dtype), output_loading_info=True, **options
        )
    missing = sorted(report["missing_keys"])
    require((not missing, f"{name} lacks {len(missing)} weights, such as {missing[:1]}: download it again."))
    return model.eval().requires_grad_(False)


@dataclass(kw_only=True, eq=False)
class LazyModel:
    """A transformers model whose config, processor and weights each load on first use.

    Args:
        name: A Hub name or a folder.
    """

    name: str
    dtype: Dtype = "float32"

    model_type: ClassVar[str]  # as in the model's config.json
    later_types: ClassVar[tuple[str, ...]] = ()  # others that the same code serves

    def __post_init__(self) -> None:
        check_fields(self)
        self._device = torch.device("cpu")

    @classmethod
    def around(cls, model: Any) -> Self:
        """Wrap a loaded transformers model. The processor is read from the model's own source."""
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft adapts in place
        name = getattr(model, "name_or_path", "")
        require((name, f"model is a {type(model).__name__} of unknown origin: load it with from_pretrained."))
        vlm = cls(name=name, dtype=cast(Dtype, str(model.dtype).removeprefix("torch.")))
        vlm.to(model.device).model = model
        return vlm

    def unloaded(self) -> Self:
        """Return a copy with the same settings, which has loaded nothing."""
        other, kind = copy.copy(self), type(self)
        for name in [name for name in vars(other) if isinstance(getattr(kind, name, None), cached_property)]:
            delattr(other, name)
        return other.to(torch.device("cpu"))

    def to(self, device: torch.device) -> Self:
        """Move the model to a device, now or when it loads, and return this same object."""
        self._device = device
        if "model" in vars(self):
            self.model.to(device)
        return self

    @property
    def device(self) -> torch.device:
        """The device on which the model runs."""
        return self._device

    @cached_property
    def _fingerprint(self) -> str:
        return weights_digest(self.name)

    def fingerprint(self) -> str:
        """Identify the stored weights. Adapters that are added in memory do not change it."""
        return self._fingerprint

    @cached_property
    def config(self) -> Any:
        """The model's transformers config, checked to be of a type that this class serves."""
        from transformers import AutoConfig

        with loading(self.name):
            config = AutoConfig.from_pretrained(settings_folder(self.name))
        kinds = self.model_type, *self.later_types
        if config.model_type not in kinds:
            problem = f"vlm.name={self.name} is a {config.model_type} model"
            raise InputError(f"{problem}, and this vlm takes {' or '.join(kinds)}. Change vlm or vlm.name.")
        return config

    @cached_property
    def processor(self) -> Any:
        """The model's transformers processor, which holds its tokenizer and its image preprocessing."""
        from transformers import AutoProcessor

        with loading(self.name):
            return AutoProcessor.from_pretrained(settings_folder(self.name))

    @cached_property
    def model(self) -> Any:
        """The stock transformers model."""
        from transformers import AutoModelForImageTextToText

        model = load_weights(AutoModelForImageTextToText, self.name, self.dtype, config=self.config)
        return model.to(self._device)

    def load(self, *, weights: bool = True) -> None:
        """Load the model now, and not at its first use. One of another kind is refused by its config."""
        with _LOADING:
            for part in ("config", "processor", "model") if weights else ("config", "processor"):
                getattr(self, part)
