"""Feature arrays that the user's own pipeline saved."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bodhi_exp.core.constraints import Checked, Count
from bodhi_exp.core.errors import require
from bodhi_exp.core.files import check_size
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.data.array_files import read_arrays
from bodhi_exp.data.pairs import LayerPair, pair_layers


@dataclass(frozen=True, kw_only=True)
class Arrays(Checked):
    """Files of clean and noised features and, optionally, of masks. Layers are paired by name.

    Args:
        limit: Use only the first images (or vectors, of two-dimensional arrays).
        precision: The format of values that were saved as raw bits, as NumPy saves bfloat16.
    """

    clean: str
    observed: str
    sensitive: str | None = None
    limit: Count | None = None
    precision: str | None = None
    max_file_gb: float = 8.0

    @cached_property
    def _paths(self) -> dict[str, Path]:
        given = {"clean": self.clean, "observed": self.observed, "sensitive": self.sensitive}
        paths = {role: Path(name).expanduser() for role, name in given.items() if name is not None}
        for role, path in paths.items():
            require((path.is_file(), f"dataset.{role}={path} is not a file: check the path."))
            check_size(path, self.max_file_gb, "dataset.max_file_gb")
        return paths

    def fingerprint(self) -> str:
        """Return a digest of the files' content."""
        return digest([file_digest(path) for path in self._paths.values()])

    def pairs(self, seed: int) -> list[LayerPair]:
        """Read the files, and return each layer's clean and observed features. The seed is not used."""
        arrays = {role: read_arrays(path, self.max_file_gb) for role, path in self._paths.items()}
        pairs = pair_layers(arrays["clean"], arrays["observed"], arrays.get("sensitive"), self.precision)
        return [pair.first(self.limit) for pair in pairs]
