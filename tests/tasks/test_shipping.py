"""The job of shipping a camera: its own files, the cost of a defence, the one page and the gate."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import bodhi_exp
from bodhi_exp.attacks.probing import agreement
from bodhi_exp.attacks.scoring.gate import rises
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.named import NAMED, parts_for
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import render
from bodhi_exp.data.charts import crowded_chart, standard_chart
from bodhi_exp.pruning.baselines import Random
from tests.backbones.graphs import Classifier, export
from tests.training.small import scene

pytestmark = pytest.mark.usefixtures("shared_controls")

IMAGES = [scene(seed)[0] for seed in range(24)]
PIXELS = torch.stack([render(image, (32, 32)) for image in IMAGES]) / 255


def measure(defence=None, encoder=None, images=IMAGES, **options):
    options = {"attacks": "reidentify", "size": 32, "layer": "stem"} | options
    return bodhi_exp.measure_leakage(Classifier() if encoder is None else encoder, images, defence, **options)


def drown(features):
    return features + 1e4 * torch.randn_like(features)


def coarse(features):
    return (4 * features).round() / 4


def words_of(page):
    return " ".join(re.sub("<style>.*?</style>|<[^>]*>", " ", page, flags=re.S).split())


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(IMAGES):
        image.save(tmp_path / f"photos/{number}.png")
    return tmp_path / "photos"


@torch.no_grad()
def test_agreement_is_how_often_the_models_class_or_nearest_picture_stays(tmp_path):
    model = Classifier()
    pooled = [model.block(change(model.stem(PIXELS))).mean(dim=(2, 3)) for change in (coarse, lambda x: x)]
    ours, theirs = (model.head(one).argmax(dim=1) for one in pooled)
    expected = float((ours == theirs).float().mean())
    for result in (measure(coarse), measure(coarse, export(tmp_path / "m.onnx"))):
        assert 0 < result.agreement == pytest.approx(expected) and expected < 1
        assert result.metrics["agreement_baseline"] == pytest.approx(theirs.bincount().max() / 24)

    model.head = nn.Identity()
    units = [nn.functional.normalize(one) for one in pooled]
    ours, theirs = ((one @ units[1].T).fill_diagonal_(-2).argmax(dim=1) for one in units)
    result = measure(coarse, model)
    assert result.agreement == pytest.approx(float((ours == theirs).float().mean())) and result.agreement < 1
    assert result.metrics["agreement_on"] == "most similar picture"
    close = measure(coarse, model, agreement=lambda ours, theirs: (ours - theirs).norm() < 0.1)
    assert close.agreement == pytest.approx(float(((pooled[0] - pooled[1]).norm(dim=1) < 0.1).float().mean()))


class WithRegisters(nn.Module):
    """Classifies by its class token alone. Its registers, which follow that, point the other way."""

    def __init__(self, registers):
        super().__init__()
        torch.manual_seed(0)
        self.registers, self.block = registers, nn.Identity()
        self.patches, self.head = nn.Conv2d(3, 16, 4, 4, bias=False), nn.Linear(16, 10, bias=False)

    def forward(self, pixels):
        tokens = self.patches(pixels - 0.5).flatten(2).mT
        first = tokens.mean(dim=1, keepdim=True)
        return self.head(self.block(torch.cat([first, *[-first] * self.registers, tokens], dim=1))[:, 0])


@pytest.mark.parametrize("registers", [0, 4])
def test_a_class_token_keeps_its_place_when_the_patches_are_pooled(registers):
    def pooled(x):
        maps = x[:, 1 + registers :].mT.unflatten(2, (8, 8))
        return torch.cat([x[:, : 1 + registers], nn.functional.avg_pool2d(maps, 2).flatten(2).mT], dim=1)

    assert measure(pooled, WithRegisters(registers), IMAGES[:8], layer="block").agreement == 1


def test_the_server_decodes_whatever_is_sent_and_noise_alone_agrees_by_chance():
    assert measure().agreement == 1 and measure(layer=None).agreement is None
    for defence in ("int8", lambda x: (50 * x).round().to(torch.int8), lambda x: torch.cat([x, -x], dim=1)):
        assert measure(defence).agreement > 0.9
    assert measure(Random(ratio=0.1)).agreement > 0.7
    drowned = measure(drown).metrics
    assert drowned["agreement_low"] < drowned["agreement_baseline"] < 1


def test_defences_by_name_as_components_and_in_lists(compose):
    for name, make in NAMED.items():
        if isinstance(codec := make(), Codec):
            assert vars(codec).items() <= dict(compose(["task=attack", f"codec={name}"]).codec).items()
    assert parts_for("ocr + int4").keys() == {"redaction", "codec"} and parts_for("none") == {}
    assert measure("int4").metrics == measure(Codec(bits=4)).metrics
    chained = measure([coarse, nn.Conv2d(12, 4, 1).double(), "int8"])
    assert chained.bytes == 64 * (4 + 2) and "coarse, then Conv2d" in repr(chained)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"defence": "int5"}, "choose from int8, int4"),
        ({"defence": ["int4", coarse]}, "coarse must come before it"),
        ({"defence": [coarse, "pca"]}, "pca projects before"),
        ({"defence": ["int4", "pca"]}, "two of codec"),
        ({"agreement": "top5"}, "agreement='top5' is not known"),
        ({"agreement": "class", "layer": None}, "layer=NAME"),
        ({"agreement": lambda ours, theirs: ours}, "return True, False or one number"),
        ({"encoder": "camera.tflite"}, "neither an .onnx file nor a folder"),
    ],
)
def test_a_mistake_is_named(options, said):
    with pytest.raises(InputError, match=said):
        measure(**options)


@torch.no_grad()
def test_captured_messages_pair_with_their_pictures(tmp_path, photos):
    (folder := tmp_path / "messages").mkdir()
    (folder / "0.bin").write_bytes(b"raw")
    options = {"images": photos, "layer": None, "attacks": None}
    with pytest.raises(InputError, match=r"It holds 0\.bin\. Save each message"):
        measure(None, folder, **options)
    for number, maps in enumerate(Classifier().stem(PIXELS)):
        np.save(folder / f"{number}.npy", (50 * maps[None]).round().to(torch.int8).numpy())
    result = measure(None, folder, **options)
    assert result.bytes == 12 * 64 and result["inversion"].conclusion == "leaks"
    assert "cannot run the model" in result._repr_html_() and "can read print" in result._repr_html_()
    np.save(folder / "stray.npy", np.zeros((12, 8, 8)))
    with pytest.raises(InputError, match=r"stray\.npy belong to none"):
        measure(None, folder, **options)
    (folder / "7.npy").unlink()
    with pytest.raises(InputError, match=r"no features for .*7\.png\. These have no picture: stray\.npy"):
        measure(None, folder, **options)


@pytest.mark.parametrize("frame", [(180, 320), (320, 180)])
def test_print_keeps_its_proportions_on_any_frame(frame):
    square, wide = (standard_chart(np.random.default_rng(0), one) for one in [(180, 180), frame])
    for codes in (wide, crowded_chart(np.random.default_rng(0), frame)):
        assert all(min(code.place.box) >= 0 and max(code.place.box) <= 1 for code in codes)
    for ours, usual in zip(wide, square, strict=True):
        assert ours.place.height * frame[0] == pytest.approx(usual.place.height * 180)
        assert ours.place.advance * frame[1] == pytest.approx(usual.place.advance * 180)


def test_the_first_page_says_what_leaks_and_what_to_do_and_nothing_that_does_not_apply(tmp_path):
    result = measure("int4", export(tmp_path / "<b>.onnx", ("n", 3, 28, 48)), size=None, attacks=None)
    assert {picture.size for picture in result["inversion"].reconstructions.values()} == {(48, 28)}
    assert result["legibility"].chart["height"].tolist() == [1, 1.5, 2.2, 3.2]
    report = result.save(tmp_path / "saved").read_text()
    text = words_of(report.partition("<body>")[2])
    assert text.startswith("A server can redraw these pictures, and tell which known picture was sent.")
    parts = [
        "&lt;b&gt;.onnx",
        "What to do",
        "Original",
        "What the server reads",
        "costs",
        "Threat",
        "not tested",
        "Details",
    ]
    places = list(map(text.index, parts))
    assert places == sorted(places) and report.index("<img") < report.index("<table")
    assert not re.search("organ|adapter|paradigm|decoder is not cut|differential|Sequential", text)
    assert "<img" not in (tmp_path / "saved/summary.html").read_text()
    assert "<img" in result._repr_html_() and "<body" not in result._repr_html_()
    figure = result.plot()
    assert len(figure.axes) == 4 and figure._repr_png_().startswith(b"\x89PNG")
    assert [bar.get_height() for bar in figure.axes[0].patches] == [
        result.metrics[f"reidentify_top1{end}"] for end in ("_undefended", "")
    ]


def test_the_gate_trips_on_a_model_that_leaks_more_and_refuses_what_it_cannot_compare(tmp_path):
    safe, leaky = measure(drown), measure()
    safe.save(tmp_path / "safe")
    assert leaky.worse_than(safe) == leaky.worse_than(tmp_path / "safe") == ["reidentify"]
    assert leaky.worse_than(tmp_path / "safe/metrics.json") == ["reidentify"]
    assert safe.worse_than(leaky) == leaky.worse_than(leaky) == measure(drown, seed=1).worse_than(safe) == []
    both = ["reidentify", "inversion"]
    usual = measure(attacks=both)
    others = {
        "the pictures": measure(images=IMAGES[1:], attacks=both),
        r"effort \(standard then, quick now\)": measure(attacks=both, effort="quick"),
        "the size": measure(attacks=both, size=16),
        "gradients then, queries now": measure(None, export(tmp_path / "m.onnx"), attacks=both),
        "also has Inversion": leaky,
    }
    for said, other in others.items():
        with pytest.raises(InputError, match=said):
            other.worse_than(usual)
    with pytest.raises(InputError, match="and not Inversion"):
        usual.worse_than(leaky)
    with pytest.raises(InputError, match=r"holds no metrics\.json"):
        usual.worse_than(tmp_path)
    with pytest.raises(InputError, match="version"):
        rises(leaky.metrics, leaky.metrics | {"reidentify_attacks_version": 1})
    with pytest.raises(InputError, match="costlier"):
        rises(usual.metrics | {"inversion_budget_share": 0.5}, usual.metrics)


def test_a_defence_that_only_scrambles_trips_the_gate_though_it_scores_as_low():
    safe, scrambled = measure(drown), measure(lambda x: x + 64 * torch.randint_like(x, -1000, 1000))
    assert scrambled["reidentify"].metrics["top1"] < 0.2 and scrambled.worse_than(safe) == ["reidentify"]


def test_the_baseline_of_agreement_is_the_commonest_class_wherever_its_pictures_lie():
    classes = [0] * 20 + [1] * 44
    outputs = [nn.functional.one_hot(torch.tensor(one), 2).float() for one in classes]
    same = agreement._same_class
    assert (
        agreement.Agreement(None, [], outputs, "", lambda output, own: same(output, outputs[own])).baseline
        == 44 / 64
    )
    queries = torch.eye(5)[[0, 0, 3]][None]
    assert same({"logits": queries * torch.tensor([1, 2, 1.0])[:, None]}, {"logits": queries}) == 1


def test_chance_alone_trips_the_gate_at_most_one_time_in_twenty_however_many_scores():
    rng = np.random.default_rng(0)

    def result(shift=0):
        metrics = {"attack_title": "Mine", "scores": "a,b,c,d,e,f"}
        for name in "abcdef":
            value = rng.normal(shift if name == "a" else 0)
            metrics |= {name: value, f"{name}_low": value - 1.96, f"{name}_high": value + 1.96}
        return metrics

    assert 0.01 < np.mean([bool(rises(result(), result())) for _ in range(2000)]) < 0.04
    assert np.mean([bool(rises(result(6), result())) for _ in range(200)]) > 0.9


def test_the_gate_on_the_command_line(run_task, tmp_path, photos):
    file = export(tmp_path / "camera.onnx")
    job = [
        "task=attack",
        "backbone=onnx",
        f"backbone.path={file}",
        "attack.layer=stem",
        "dataset=folder",
        f"dataset.root={photos}",
    ]
    noise = ["mechanism=gaussian", "scale=1000"]
    safe = run_task(*job, *noise)
    gate = f"worse_than='{safe.folder}'"
    worse, same = (
        run_task(*job, "codec=int8", gate),
        run_task(*job, *noise, "seed=1", gate, folder=safe.folder),
    )
    assert (worse.status, worse.metrics["worse"], same.status, same.metrics["worse"]) == (1, 1, 0, 0)
    assert "It leaks more than the earlier result" in worse.output and worse.metrics["agreement"] > 0.9
    refused = run_task(*job, "dataset.limit=8", gate)
    assert refused.status == 2 and "differ in the pictures" in refused.output
