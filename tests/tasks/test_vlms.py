"""Every task on the models whose tokens vary in number, place or width."""

from dataclasses import replace
from itertools import product

import pandas as pd
import pytest
import torch

from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scoring.conclusion import measure
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.data.photos import Photo
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.training.paradigms import Centralized, Split, UShaped
from tests.attacks.test_controls import PureNoise, staged
from tests.training.small import final_weights, questions, trained
from tests.vlm.tiny import tiny_folder, tiny_vlm

SIZES = [(64, 64), (88, 40), (32, 72)]
# The settings, each size's cells, and a token's channels.
MODELS = {
    "qwen2_5": (["vlm=qwen_vl"], [64, 55, 36], 32),
    "qwen3": (["vlm=qwen_vl"], [64, 55, 36], 96),
    "smolvlm": (["vlm=smolvlm", "vlm.tiles=2"], [256, 128, 128], 32),
}
TUNING = [
    "task=finetune",
    "task.channel=in_process",
    "schedule.rounds=1",
    "schedule.steps=4",
    "lora.rank=2",
    "paradigm.clients=1",
]


@pytest.fixture
def options(kind, tmp_path, tmp_path_factory):
    rows = ["image,question,answer"]
    for number, question in enumerate(questions(12)):
        question.photo.load().resize(SIZES[number % 3]).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,Is it red?,{question.answer}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    model = [f"vlm.name={tiny_folder(tmp_path_factory, kind)}", "vlm.dtype=float32", "vlm.max_new_tokens=2"]
    data = ["dataset=vqa_table", f"dataset.root={tmp_path / 'table.csv'}"]
    return [*MODELS[kind][0], *model, "vlm.instruction=''", *data]


@pytest.mark.parametrize("kind", MODELS)
def test_pruning_counts_every_channel_the_mask_and_the_grid(run_task, kind, options):
    _, cells, width = MODELS[kind]
    run = run_task("task=prune", *options, "dataset.split=all", "pruning.ratio=0.5", "task.timed_questions=1")
    records, kept = pd.read_csv(run.folder / "records.csv"), [round(count / 2) for count in cells]
    assert records["tokens"].tolist() == kept * 4
    assert (
        records["bytes"].tolist()
        == [4 * width * k + -(-n // 8) + 4 for k, n in zip(kept, cells, strict=True)] * 4
    )
    table = pd.read_csv(run.folder / "comparison.csv").set_index("policy")
    assert table.loc["random", "tokens"] == pytest.approx(records["tokens"].mean(), abs=0.5)


@pytest.mark.parametrize("kind", ["qwen2_5", "qwen3"])
def test_training_across_a_cut_learns_what_unsplit_training_does(kind, tmp_path, tmp_path_factory):
    vlm, paradigms = (
        tiny_vlm(tmp_path_factory, kind),
        [Centralized(), Split(clients=1, cut=1), UShaped(clients=1)],
    )
    whole, *split = (
        final_weights(trained(vlm, tmp_path / str(n), paradigm, policy=Random(), rounds=1))
        for n, paradigm in enumerate(paradigms)
    )
    assert all(weights.any() for weights in whole.values())
    for found in split:
        torch.testing.assert_close(found, whole, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("cut", [1, 2])
def test_a_defence_at_the_cut_covers_the_features_that_later_layers_take(cut, tmp_path_factory):
    vlm, (one, other) = tiny_vlm(tmp_path_factory, "qwen3"), questions(2)
    pipeline = VlmPipeline(vlm, stages=Stages(torch.zeros_like, noise_at="cut"), cut=cut)
    with torch.no_grad():
        values = pipeline.send([Request.of(one)]).message.parts["values"]
    assert values.shape[1] == 32 * (3 - cut) and not values.any()
    same_words = [one, replace(one, id="1", photo=other.photo)]
    first, second = Evaluator(same_words).losses(pipeline)
    assert first == second


@pytest.mark.parametrize("kind", ["qwen3", "smolvlm"])
def test_messages_and_a_recording_are_attacked(run_task, kind, options):
    options += ["pruning=random", "pruning.ratio=0.25"]
    tuned = run_task(
        *TUNING, *options, "paradigm=split", "paradigm.cut=1", "task.record=true", "task.round_questions=0"
    )
    attack = ["task=attack", *options, "dataset.split=all"]
    assert run_task(*attack, "attack=reidentify").metrics["conclusion"] == "leaks"
    assert (
        run_task(*attack, "attack=reidentify", f"recording='{tuned.folder}'").metrics["conclusion"] == "leaks"
    )


@pytest.mark.parametrize("kind", ["qwen3"])
def test_the_text_is_read_behind_a_cut_that_deepstack_features_cross(run_task, kind, options):
    cut = ["paradigm=u_shaped", "paradigm.cut=1", "dataset.split=all"]
    assert (
        run_task("task=attack", *options, *cut, "attack=text", "attack.strings=8").metrics["token_accuracy"]
        > 0.9
    )


def shaped(folder, sizes):
    """Return 16 pictures that take the sizes in turn, with the size as an attribute."""
    data = []
    for number, question in enumerate(questions(16)):
        question.photo.load().resize(size := sizes[number % len(sizes)]).save(
            path := folder / f"{number}.png"
        )
        data.append(replace(question, photo=Photo(path.name, path), attributes={"folder": str(size)}))
    return data


def test_the_shape_of_an_image_gives_it_away_behind_pure_noise(tmp_path, tmp_path_factory):
    data = shaped(tmp_path, list(product((16, 32, 64, 128), repeat=2)))
    scenario = staged(tiny_vlm(tmp_path_factory, "qwen2_5"), tmp_path, mechanism=PureNoise(), data=data)
    assert Reidentify(regions=False).run(scenario).main.estimate.value >= 8 / 16  # chance is one in 16


def test_the_shape_gives_away_an_attribute_that_goes_with_it(tmp_path, tmp_path_factory):
    data = shaped(tmp_path, [(16, 120), (120, 16), (40, 40), (80, 32)])
    scenario = staged(tiny_vlm(tmp_path_factory, "qwen2_5"), tmp_path, mechanism=PureNoise(), data=data)
    assert Attribute(attribute="folder").run(scenario).main.estimate.value > 0.9


class Constant:
    def apply(self, values, site):
        return values * 0 + 1


def test_the_shape_alone_finds_one_picture_of_each_shape(tmp_path, tmp_path_factory):
    data = shaped(tmp_path, [(16, 120), (120, 16), (40, 40), (80, 32)])
    scenario = staged(tiny_vlm(tmp_path_factory, "qwen2_5"), tmp_path, mechanism=Constant(), data=data)
    assert Reidentify(regions=False).run(scenario).main.estimate.value == 4 / 16


@pytest.mark.parametrize("keep_positions", [True, False])
def test_one_very_wide_image_does_not_stop_an_attack_on_the_others(
    tmp_path, tmp_path_factory, keep_positions
):
    vlm, policy = tiny_vlm(tmp_path_factory, "qwen2_5"), Random(ratio=0.25, keep_positions=keep_positions)
    scenario = staged(vlm, tmp_path, policy=policy, data=shaped(tmp_path, [(280, 24), *[(64, 64)] * 15]))
    assert Reidentify(regions=False).run(scenario).main.works


def test_noise_on_an_overview_gets_no_credit(tmp_path, tmp_path_factory):
    vlm, data = tiny_vlm(tmp_path_factory, "smolvlm", tiles=2), shaped(tmp_path, [(64, 30)])
    finding = measure(Reidentify(regions=False), staged(vlm, tmp_path, mechanism=PureNoise(), data=data))
    assert finding.conclusion == "no conclusion" and "overview" in finding.doubt
