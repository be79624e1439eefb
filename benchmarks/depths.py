"""Draws docs/images/depths.jpg: one built-in photograph with an eye chart, redrawn from each depth of ResNet-18."""

from dataclasses import replace

from matplotlib.figure import Figure

from benchmarks.common import ROOT
from benchmarks.seeing import MODELS
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.streams import stream
from bodhi_exp.data.charts import Charted, standard_chart
from bodhi_exp.data.sample import Sample
from bodhi_exp.data.vqa.selection import questions_or_photos


def main() -> None:
    astronaut, *public = questions_or_photos(Sample())
    codes = next(
        chart
        for chart in (standard_chart(stream(number, "figure")) for number in range(10_000))
        if all(code.place.top > 0.4 for code in chart)  # below her face
    )
    victim, attack = replace(astronaut, photo=Charted.on(astronaut.photo, codes)), Inversion()
    backbone, layers = MODELS["resnet18"]
    pictures = {"The original": attack.pixels([victim])[0]}
    for layer in layers:
        pipeline = ClientSpec(encoder=backbone, layer=layer).pipeline(Cache(), choose_device("auto"), 0)
        scenario = Scenario(pipeline, [victim, *public])
        view = scenario.view(requests_of(public), scenario.intercept([victim]))
        (pictures[f"From {layer}"],) = attack.guesses(view, [victim], scenario.seed)
    figure = Figure(figsize=(2.3 * len(pictures), 2.6), layout="constrained")
    for axis, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axis.imshow(picture.permute(1, 2, 0))
        axis.set(title=title)
        axis.set_axis_off()
    figure.savefig(ROOT / "docs/images/depths.jpg", dpi=130, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    main()
