"""Time and memory for ten times the images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, command
from bodhi_exp.data.sample import Sample

FEW = 32  # enough to fill the sample of 512 vectors a layer


def measure() -> Iterator[Row]:
    pictures, results = [photo.load().resize((320, 320)) for photo in Sample().photos()], []
    for count in (FEW, 10 * FEW):
        with tempfile.TemporaryDirectory() as folder:
            for index in range(count):  # each one different, or the cache would answer
                pictures[index % len(pictures)].rotate(index).save(Path(folder, f"{index}.jpg"))
            results.append(command(Path(folder, ".work"), "dataset=folder", f"dataset.root='{folder}'"))
    (few_time, few_memory), (time, memory) = results
    yield Row(
        "Ten times the images, times the time", time / few_time, 11, False, f"{time:.0f} s, {few_time:.0f} s"
    )
    detail = f"{memory:.2f} GB, {few_memory:.2f} GB"
    yield Row("Ten times the images, times the memory", memory / few_memory, 1.3, False, detail)
