"""Every task on the simulated device. `test_tasks.py` runs this file in a process of its own.

To add a case, add a line to CASES. To run one: pytest tests/simulated/cases.py -k finetune
"""

import shlex

import pytest
import torch
from torch import nn

import bodhi_exp
from bodhi_exp.app.config.sources import CONF
from bodhi_exp.attacks import learning
from bodhi_exp.attacks.effort import BUDGETS
from bodhi_exp.attacks.messages.maps import FeatureMaps
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.sender import CommonGrid
from bodhi_exp.attacks.pixels import optimisation
from bodhi_exp.attacks.pixels.decoder import LinearDecoder
from bodhi_exp.attacks.pixels.judge import Judge
from bodhi_exp.attacks.secrets.digit_reader import PixelReader, UnplacedReader
from bodhi_exp.core.streams import stream
from bodhi_exp.data.charts import standard_chart
from bodhi_exp.vlm.base import Vlm
from tests.simulated.device import NAME, Placed, PlacementError, register
from tests.training.small import on_disk, scene, subjects_on_disk
from tests.vlm.tiny import tiny_folder

TUNING = "schedule.rounds=1 schedule.steps=1 schedule.batch_size=2 lora.rank=2"
FINETUNE = f"task=finetune task.channel=in_process task.round_questions=0 {TUNING} {{table}}"
ATTACK = "task=attack vlm=llava {coarse} {table}"
PRUNE = "task=prune {table} dataset.limit=2 task.timed_questions=1 task.examples=0"
NOISE = "mechanism=gaussian scale=0.1 clip_norm=5"
UNTRIED = ("fixed", "dtp", "dtp_blanked", "dtp_noise", "divprune", "random")

# A name in braces stands for the overrides that the fixture `parts` gives it.
CASES = {
    "audit": "task=audit {siglip} {photos} replicates=0 assessor=all assessor.members.empa.max_iter=2",
    "calibration": "task=calibration {siglip} {photos} alpha=0.4 replicates=4 task.trials=4 assessor=empa "
    "assessor.max_iter=1",
    "audit_mechanism": "task=audit_mechanism ~mechanism +mechanism._target_=torch.nn.PReLU task.trials=1000 "
    "task.shape=[2]",
    "extract-backbone": "task=extract {siglip} {photos}",
    "extract-qwen": "task=extract vlm=qwen_vl {qwen2_5} {photos}",
    "train_dtp": "task=train_dtp vlm=llava {llava} {table} {teachers} task.epochs=1 task.head_epochs=1 "
    "task.oracle_questions=2",
    "prune-dtp": f"{PRUNE} vlm=llava {{llava}} {{dtp}} {NOISE} {{public}} codec=pca codec.bits=4 task.denoise=true",
    "prune-smolvlm": f"{PRUNE} vlm=smolvlm {{smolvlm}} pruning=visionzip {{public}} codec=bottleneck codec.steps=1",
    "prune-qwen": f"{PRUNE} vlm=qwen_vl {{qwen3}} pruning=fastv",
    "finetune-federated": f"{FINETUNE} vlm=llava {{coarse}} vlm.dtype=float16 paradigm=federated paradigm.clients=1 "
    "paradigm.adapter_bits=4 {public} codec=pca codec.trainable=true",
    "finetune-split": f"{FINETUNE} vlm=qwen_vl {{qwen3}} paradigm=split paradigm.clients=1 paradigm.cut=1 "
    "regulariser=nopeek schedule.batch_size=16 pruning=random",
    "finetune-u_shaped": f"{FINETUNE} vlm=llava {{deep}} paradigm=u_shaped paradigm.clients=1 {NOISE} {{public}} "
    "task.noise_at=cut codec=int8 task.record=true task.test_loss=false regulariser=ressfl "
    "regulariser.pretraining_steps=0 pruning=pyramiddrop",
    "attribute": f"{ATTACK} attack=attribute attack.attribute=yes_no attack.question=null",
    "fora": f"{ATTACK} attack=fora attack.steps=1 attack.side=16",
    "fsha": f"{ATTACK} attack=fsha attack.steps=1 attack.side=16 paradigm=u_shaped lora.rank=2",
    "identity": "task=attack attack=identity vlm=llava {coarse} {subjects}",
    "idlg": f"{ATTACK} attack=idlg attack.steps=1 attack.images=1 attack.candidates=1 attack.side=16 lora.rank=2",
    "inversion": f"{ATTACK} attack=inversion attack.side=16 {NOISE}",
    "legibility": "task=attack attack=legibility attack.side=32 {siglip} {table}",
    "membership": f"{ATTACK} attack=membership attack.canaries=16 attack.epochs=null {TUNING}",
    "readout": f"{ATTACK} attack=readout plant=code attack.practice=16",
    "reidentify": "task=attack attack=reidentify {siglip} {table} {public} codec=int4",
    "span": f"{ATTACK} attack=span attack.sees=round attack.images=4 attack.round=1 paradigm.clients=1 {TUNING}",
    "text": f"{ATTACK} attack=text attack.questions=2 attack.strings=2 attack.shortlist=2",
    "frontier": "task=frontier vlm=llava {coarse} {table} task.attacks.inversion=null task.attacks.attribute=null "
    "task.defences.noise.noise=[1] " + " ".join(f"task.defences.{name}=null" for name in UNTRIED),
}
WITH_STATISTICS = {"audit", "calibration"}  # `statistics_device` leaves their float64 on any device but MPS
HOUSEKEEPING = {"cache", "report", "reproduce", "ui", "upload"}


@pytest.fixture(scope="session", autouse=True)
def device():
    register()


@pytest.fixture
def parts(run_task, tmp_path_factory, model_folder, pruner_options):
    """Return a function from a name in braces to its overrides. Any other name is a kind of tiny VLM."""
    pruner, subjects = tmp_path_factory.getbasetemp() / "train_dtp", subjects_on_disk(tmp_path_factory)

    def dtp():
        if not pruner.exists():  # that case was left out
            run_task(*command("train_dtp"), "device=cpu", folder=pruner)
        return ["pruning=dtp", f"pruning.checkpoint={pruner / 'checkpoint'}"]

    def vlm(kind):
        folder = tiny_folder(tmp_path_factory, kind)
        return [f"vlm.name={folder}", "vlm.dtype=float32", "vlm.instruction=''", "vlm.max_new_tokens=1"]

    known = {
        "photos": lambda: ["dataset=folder", f"dataset.root={subjects / 's0'}"],
        "public": lambda: [f"public_images={subjects / 's1'}"],
        "table": lambda: [*on_disk(tmp_path_factory, 8)[-2:], "dataset.split=all"],
        "subjects": lambda: ["dataset=folder", f"dataset.root={subjects}"],
        "siglip": lambda: [f"backbone.name={model_folder('siglip')}"],
        "teachers": lambda: pruner_options("task"),
        "dtp": dtp,
    }

    def expanded(word):
        name = word.strip("{}")
        return [word] if name == word else known[name]() if name in known else vlm(name)

    def command(case):
        return [override for word in shlex.split(CASES[case]) for override in expanded(word)]

    return command


@pytest.mark.usefixtures("fewer_conditions")
@pytest.mark.parametrize("case", CASES)
def test_a_task_runs_on_the_device(run_task, parts, tmp_path_factory, monkeypatch, case):
    monkeypatch.setattr(Placed, "has_float64", case in WITH_STATISTICS)
    command, before = parts(case), Placed.operations
    result = run_task(*command, f"device={NAME}", folder=tmp_path_factory.getbasetemp() / case)
    assert result.status == 0, result.output
    assert Placed.operations > before


@pytest.mark.parametrize(("group", "left_out"), [("task", HOUSEKEEPING), ("attack", set())])
def test_every_option_has_a_case(group, left_out):
    words = {word for case in CASES.values() for word in case.split()}
    options = {path.stem for path in (CONF / group).glob("*.yaml")} - left_out
    assert {f"{group}={option}" for option in options} <= words


def test_measure_leakage_and_its_attackers_run_on_the_device(monkeypatch):
    seen, trained = set(), {}

    def defence(features):
        seen.add(features.device.type)
        return features + 0.01 * torch.randn_like(features)

    def descend(optimisers, *arguments, **options):
        for group in optimisers[0].param_groups:
            trained[type(optimisers[0]).__name__] = group["params"][0].device.type
        return real_descend(optimisers, *arguments, **options)

    real_descend = learning.descend
    for module in (learning, optimisation):
        monkeypatch.setattr(module, "descend", descend)
    images, classes = [scene(seed)[0] for seed in range(12)], [0, 1] * 6
    options = {"labels": classes, "targets": classes, "identities": [0, 1, 2, 3] * 3, "size": 16}
    encoder = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    result = bodhi_exp.measure_leakage(encoder, images, defence, **options, device=NAME)
    assert len(result.table) == 5 and seen == {NAME}
    assert trained == dict.fromkeys(["Muon", "Adam", "AdamW"], NAME)  # the decoder, the pixels and the reader


@pytest.mark.parametrize("reader", [PixelReader, UnplacedReader])
def test_the_other_readers_of_digits_run_on_the_device(reader):
    charts = [standard_chart(stream(number, "chart")) for number in range(8)]
    messages = [Received(torch.randn(16, 5), torch.arange(16), (4, 4)) for _ in charts]
    maps = FeatureMaps(messages)
    more = LinearDecoder(maps, messages, torch.rand(8, 3, 16, 16)) if reader is PixelReader else 1.0
    read = reader(maps, zip(messages, charts, strict=True), 2, BUDGETS["quick"], torch.device(NAME), more)
    assert list(map(len, read(messages[0], [code.place for code in charts[0]]))) == [6] * 4


def test_the_optimisers_layout_and_the_judge_run_on_the_device(model_folder):
    device = torch.device(NAME)
    layout = optimisation._Layout((34, 2), CommonGrid((34, 2), (17, 1)), (4, 1), device)
    assert layout(torch.ones(2, 69, 3, device=NAME)).cpu().allclose(torch.ones(2, 4, 12))
    picture = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
    there, here = (
        Judge(str(model_folder("dinov2")), place).embed(picture) for place in (device, torch.device("cpu"))
    )
    torch.testing.assert_close(there, here)


def test_a_black_box_on_the_device_may_give_integers():
    class Signs(torch.nn.PReLU):
        def forward(self, values):
            return super().forward(values).sign().int()

    assert bodhi_exp.audit_mechanism(Signs().to(NAME), 2, trials=100).verdict == "violated"


def test_a_missing_move_is_caught_here_and_not_on_the_cpu(run_task, parts, monkeypatch):
    def embed(vlm, ids):  # as the product's, but the tokens stay where they were made
        return vlm.model.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))

    monkeypatch.setattr(Vlm, "_embed", embed)
    command = [*parts("attribute"), "paradigm=split"]
    assert run_task(*command, "device=cpu").status == 0
    with pytest.raises(PlacementError, match="embedding"):
        run_task(*command, f"device={NAME}")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([here, there]),
        lambda there, here: here[there.long()],
        lambda there, here: here.sum().add_(there.sum()),
        lambda there, here: there.numpy(),
        lambda there, here: there.double(),
        lambda there, here: here.double().to(NAME),
    ],
)
def test_the_device_refuses_what_cuda_or_mps_does_and_allows_what_both_do(mistake):
    there, here = torch.ones(2, device=NAME), torch.ones(2)
    with pytest.raises(PlacementError):
        mistake(there, here)
    assert (there[here.long()] * here.sum()).cpu().numpy().tolist() == [2, 2]
