"""Time and memory for ten times the images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, command
from bodhi_exp.data.sample import Sample

FEW = 32  # enough to fill the sample of 512 vectors a layer


def _rows(work: str, memory_target: float, *overrides: str) -> Iterator[Row]:
    pictures, results = [photo.load().resize((320, 320)) for photo in Sample().photos()], []
    for count in (FEW, 10 * FEW):
        with tempfile.TemporaryDirectory() as folder:
            for index in range(count):  # each one different, or the cache would answer
                pictures[index % len(pictures)].rotate(index).save(Path(folder, f"{index}.jpg"))
            data = "dataset=folder", f"dataset.root='{folder}'"
            results.append(command(Path(folder, ".work"), *data, *overrides))
    (few_time, few_memory), (time, memory) = results
    yield Row(f"{work}, times the time", time / few_time, 11, False, f"{time:.0f} s, {few_time:.0f} s")
    detail = f"{memory:.2f} GB, {few_memory:.2f} GB"
    yield Row(f"{work}, times the memory", memory / few_memory, memory_target, False, detail)


def measure() -> Iterator[Row]:
    yield from _rows("Ten times the images in an audit", 1.3)
    attack = "task=attack", "backbone=dinov2", "codec=int8", f"attack.gallery={FEW}"
    yield from _rows("Ten times the images in an attack with a fixed gallery", 1.5, *attack)
