"""The shapes of the models, and the amounts of work."""

from dataclasses import dataclass, field

from bodhi_exp.training.run import Transport
from bodhi_exp.training.schedule import Schedule


@dataclass(frozen=True)
class Blocks:
    """A stack of transformer blocks."""

    width: int
    mlp: int
    layers: int
    heads: int

    def settings(self) -> dict[str, int]:
        """Return the same under the names of a transformers config."""
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
        }


@dataclass(frozen=True)
class Tower(Blocks):
    """A vision encoder. `side` and `patch` are in pixels."""

    side: int
    patch: int

    def settings(self) -> dict[str, int]:
        return super().settings() | {"image_size": self.side, "patch_size": self.patch}


@dataclass(frozen=True)
class Decoder(Blocks):
    """A Llama."""

    key_heads: int
    vocabulary: int

    def settings(self) -> dict[str, int]:
        return super().settings() | {"num_key_value_heads": self.key_heads, "vocab_size": self.vocabulary}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """By default those of SigLIP base, DINOv2 small, SmolVLM-256M and LLaVA-1.5-7B.

    Args:
        photos: How many a backbone encodes.
        vlm_photos: How many a VLM encodes and trains on. Each has two questions.
        photo_size: Width and height.
        mixtures: The shape of EM's data: sets, vectors, dimensions.
        partitions: The same for MDAV.
        message_bytes: The largest message that goes through NCCL.
        repeats: How often a work is timed, after one run that warms up.
    """

    siglip: Tower = field(default=Tower(768, 3072, 12, 12, 224, 16))
    dinov2: Tower = field(default=Tower(384, 1536, 12, 6, 518, 14))
    smolvlm: tuple[Tower, Decoder] = Tower(768, 3072, 12, 12, 512, 16), Decoder(576, 1536, 30, 9, 3, 49280)
    llava: tuple[Tower, Decoder] = Tower(1024, 4096, 24, 16, 336, 14), Decoder(4096, 11008, 32, 32, 32, 32064)
    photos: int = 128
    vlm_photos: int = 32
    photo_size: tuple[int, int] = 640, 480
    mixtures: tuple[int, int, int] = 100, 512, 384
    partitions: tuple[int, int, int] = 130, 256, 384
    schedule: Schedule = field(default=Schedule(rounds=3, steps=6))
    transport: Transport = "processes"
    message_bytes: int = 1 << 26
    repeats: int = 3
