"""A trained pruner on disk: `config.json` and `model.safetensors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder, read_json, remove_partial_files, set_aside, write_bytes
from bodhi_exp.core.hub import is_put_off, loading, locate, weight_files
from bodhi_exp.core.identity import digest
from bodhi_exp.core.manifest import Format
from bodhi_exp.core.tensorfile import from_bytes, to_bytes
from bodhi_exp.data.vqa.content import fold_of
from bodhi_exp.pruning.network import ThresholdPredictor, Widths
from bodhi_exp.sensitivity.head import SensitivityHead

FORMAT = Format("bodhi-exp-dtp")


def signature(name: str) -> str:
    """Identify a model by the shape and first row of every tensor.

    Unlike a digest of its files, this survives saving it again, in other shards or a wider dtype.
    Stored checkpoints depend on it: never change it within a version of FORMAT.
    """
    parts = set()

    def add(shape: Sequence[int], first: Tensor) -> None:
        if first.is_floating_point():
            parts.add(digest(list(shape), xxhash.xxh3_128_hexdigest(first.float().numpy().tobytes())))

    with loading(name):
        for path in weight_files(locate(name)):
            if path.suffix == ".safetensors":
                with safe_open(path, framework="pt") as file:
                    for part in map(file.get_slice, file.keys()):
                        if len(part.get_shape()) > 1:
                            add(part.get_shape(), part[:1])
            else:
                for tensor in torch.load(path, "cpu", weights_only=True, mmap=True).values():
                    if tensor.ndim > 1:
                        add(tensor.shape, tensor[:1])
    return digest(sorted(parts))


class ModelStamp(BaseModel, frozen=True):
    """The name and the `signature` of a frozen model that a pruner was trained with."""

    name: str
    signature: str

    @classmethod
    def of(cls, name: str) -> "ModelStamp":
        """Return the stamp of a Hub model or a folder, whose path is made absolute."""
        folder = Path(name).expanduser()
        return cls(name=str(folder.resolve()) if folder.is_dir() else name, signature=signature(name))

    def check(self, name: str, setting: str) -> None:
        """Raise if the model `name` has other weights. The message blames the config key `setting`."""
        if not is_put_off(name) and signature(name) != self.signature:
            problem = f"The pruner was trained for {self.name}, and {setting}={name} has other weights"
            raise InputError(f"{problem}: use that model, or run task=train_dtp for this one.")


class Description(BaseModel, frozen=True):
    """A pruner's `config.json`: the models and the concepts that it was trained for, and its settings."""

    vlm: ModelStamp
    vlm_type: str
    text_encoder: ModelStamp
    patch_encoder: ModelStamp
    widths: Widths
    concepts: tuple[str, ...]
    folds: int
    training: dict[str, str | int | float | bool | list[float] | None]


@dataclass(frozen=True)
class Member:
    """One trained network, with its ratio logit for each training question, which calibrate a budget."""

    network: ThresholdPredictor
    ratio_logits: Tensor


@dataclass(frozen=True)
class Checkpoint:
    """A trained pruner: a network trained on all images, then any that each left one fold of them out.

    Args:
        trained_on: The pixel digest of every image that any stage learned from.
    """

    description: Description
    members: Sequence[Member]
    trained_on: frozenset[str]

    @cached_property
    def parameter_count(self) -> int:
        """The number of parameters in one network."""
        return sum(values.numel() for values in self.members[0].network.parameters())

    def member_index(self, content: str) -> int:
        """Return the index of the network for an image digest: one that never saw it, or else 0."""
        held_out = content in self.trained_on and len(self.members) > 1
        return 1 + fold_of(content, self.description.folds) if held_out else 0

    def head_for(self, content: str) -> SensitivityHead:
        """Return the sensitivity head of the network that prunes the image with this digest."""
        return self.members[self.member_index(content)].network.head

    def has_seen(self, content: str) -> bool:
        """Tell whether the network that prunes this image was trained on it."""
        return content in self.trained_on and len(self.members) == 1

    def fingerprint(self) -> str:
        """Return a digest of the weights and of the list of training images, for cache keys."""
        return xxhash.xxh3_128_hexdigest(self._weights())

    def _weights(self) -> bytes:
        digests = [list(bytes.fromhex(content)) for content in sorted(self.trained_on)]
        tensors = {"trained_on": torch.tensor(digests, dtype=torch.uint8)}
        for index, member in enumerate(self.members):
            state = {**member.network.state_dict(), "ratio_logits": member.ratio_logits}
            tensors |= {f"{index}/{name}": values.cpu().clone() for name, values in state.items()}
        return to_bytes(tensors)

    def save(self, folder: Path) -> None:
        """Write the weights, and a config that holds their checksum."""
        content = self._weights()
        write_bytes(folder / "model.safetensors", content)
        checksum = xxhash.xxh3_128_hexdigest(content)
        FORMAT.write(folder / "config.json", {"checksum": checksum, **self.description.model_dump()})

    @classmethod
    def load(cls, path: str | Path, setting: str = "pruning.checkpoint") -> "Checkpoint":
        """Read a pruner from its folder or its run's. An error blames the config key `setting`."""
        folder = existing_folder(path, setting)
        folder = folder / "checkpoint" if (folder / "checkpoint").is_dir() else folder  # a run's folder
        file = folder / "config.json"
        config = read_json(file) if file.is_file() else None
        if not FORMAT.holds(config):
            raise InputError(f"{setting}={path} holds no pruner: give the folder that task=train_dtp made.")
        config = FORMAT.upgraded(config, file)
        try:
            content = (folder / "model.safetensors").read_bytes()
            if xxhash.xxh3_128_hexdigest(content) != config["checksum"]:
                raise ValueError("its weights do not match their checksum")
            return cls._parse(Description.model_validate(config), from_bytes(content))
        except (OSError, KeyError, ValueError, ValidationError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"The pruner in {folder} is damaged ({cause}): copy or train it again."
            ) from None

    @classmethod
    def _parse(cls, description: Description, tensors: dict[str, Tensor]) -> "Checkpoint":
        count = 1 + (description.folds if description.folds > 1 else 0)
        if {name.partition("/")[0] for name in tensors} != {"trained_on", *map(str, range(count))}:
            raise ValueError(f"its weights are not those of {description.folds} folds")
        members = []
        for index in range(count):
            state = {name.partition("/")[2]: v for name, v in tensors.items() if name.startswith(f"{index}/")}
            logits = state.pop("ratio_logits")
            with torch.device("meta"):
                network = ThresholdPredictor(description.widths)
            network.load_state_dict(state, assign=True)
            members.append(Member(network.eval().requires_grad_(False), logits))
        trained_on = frozenset(bytes(row).hex() for row in tensors["trained_on"].tolist())
        return cls(description, members, trained_on)


def _are_a_pruners(weights: Path) -> bool:
    try:
        with safe_open(weights, framework="pt") as file:
            return {"trained_on", "0/ratio_logits"} <= set(file.keys())
    except (OSError, SafetensorError):
        return False


def make_room(run: Path) -> None:
    """Move an earlier pruner in a run's folder aside. Refuse to replace files that are not a pruner's."""
    config, weights = "checkpoint/config.json", "checkpoint/model.safetensors"
    if (run / config).exists():
        ours = FORMAT.is_at(run / config)
    else:  # a kill may have come between the two
        ours = not (run / weights).exists() or _are_a_pruners(run / weights)
    problem = f"{run / 'checkpoint'} holds files that bodhi-exp did not write and the run would replace"
    require((ours, f"{problem}: choose another hydra.run.dir."))
    remove_partial_files(run.glob("checkpoint/.*"))
    set_aside(run, [config, weights])
