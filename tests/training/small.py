"""Small runs, on generated pictures."""

import io
from functools import cache

import numpy as np
from PIL import Image

from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation, Region
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.run import Run
from bodhi_exp.training.schedule import Schedule
from tests.vlm.tiny import tiny_folder

CACHE = Cache()  # so that the public pictures are not encoded again for every run


def scene(seed):
    """Return a smooth random picture and its regions. Odd ones have a reddish patch, which stands for a person."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((64, 64), Image.BICUBIC)
    if not seed % 2:
        return image, []
    left, top = map(int, rng.integers(4, 28, size=2))
    patch = (rng.integers(256, size=(2, 2, 3)) * [0.3, 0.5, 0.5] + [178, 0, 0]).astype(np.uint8)
    image.paste(Image.fromarray(patch).resize((32, 32), Image.BICUBIC), (left, top))
    return image, [Region("person", (left, top, 32, 32))]


@cache
def _scene_as_file(seed):
    image, regions = scene(seed)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue(), regions


def questions(count, each=1):
    found = []
    for seed in range(count):
        content, regions = _scene_as_file(seed)
        photo = Photo(f"{seed}.png", content, Annotation(64, 64, ["person"], list(regions)))
        texts = ["Is it red?", f"What is {seed} like?"][:each]
        found += [
            Question(f"{seed}-{n}", photo, text, (["no", "yes", "two"][(seed + n) % 3],))
            for n, text in enumerate(texts)
        ]
    return found


def small_run(
    vlm,
    folder,
    paradigm,
    *,
    policy=None,
    stages=None,
    dropout=0.0,
    data=None,
    record=False,
    regulariser=None,
    **schedule,
):
    settings = {
        "rounds": 2,
        "steps": 3,
        "batch_size": 2,
        "accumulation": 2,
        "learning_rate": 1e-3,
        **schedule,
    }
    return Run.of(
        data or questions(6, each=2),
        VlmPipeline(vlm, policy or KeepAll(), stages or Stages(), CACHE),
        folder,
        paradigm=paradigm,
        schedule=Schedule(**settings),
        lora=Lora(rank=4, alpha=8, dropout=dropout),
        record=record,
        regulariser=regulariser,
    )


def trained(*arguments, transport="in_process", **options):
    run = small_run(*arguments, **options)
    run.prepare(transport)
    run.train(transport)
    return run


def final_weights(run, name=""):
    return run.adapters(run.plan.schedule.rounds)[name].weights


def on_disk(tmp_path_factory, count=12, kind="deep", *, is_asked=True):
    """Return the overrides for a small LLaVA and a table of questions about `count` pictures."""
    folder = tmp_path_factory.getbasetemp() / f"table-{count}"
    if not folder.exists():
        folder.mkdir()
        rows = ["image,question,answer"]
        for question in questions(count, each=2):
            (folder / question.photo.name).write_bytes(question.photo.source)
            rows.append(f"{question.photo.name},{question.text},{question.answer}")
        (folder / "questions.csv").write_text("\n".join(rows))
    model = [
        "vlm=llava",
        f"vlm.name={tiny_folder(tmp_path_factory, kind)}",
        "vlm.dtype=float32",
        "vlm.system_prompt=''",
    ]
    data = ["dataset=vqa_table", f"dataset.root={folder / 'questions.csv'}"]
    return [*model, "vlm.instruction=''", "vlm.max_new_tokens=4", *data] if is_asked else [*model, *data]


def shaded(subject, number):
    """Return one photograph of a subject, which is a colour."""
    colour = [200 * ((subject + 1) >> bit & 1) for bit in range(3)]
    shade = np.random.default_rng([subject, number]).integers(40, size=(4, 4, 3))
    Image.fromarray((colour + shade).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return Photo(f"s{subject}/{number}.png", file.getvalue())


def subjects_on_disk(tmp_path_factory):
    """Return a folder of six subjects in two classes, with three or four photographs of each."""
    folder = tmp_path_factory.getbasetemp() / "subjects"
    if not folder.exists():
        for subject in range(6):
            (folder / f"s{subject}").mkdir(parents=True)
            for photo in (shaded(subject, number) for number in range(3 + subject % 2)):
                (folder / photo.name).write_bytes(photo.source)
        rows = [f"s{subject},{'ab'[subject % 2]}" for subject in range(6)]
        (folder / "labels.csv").write_text("\n".join(["subject,class", *rows]))
    return folder
