"""The frontier's page: a comparison, with what its rows share."""

from collections.abc import Mapping

from bodhi_exp.attacks.comparison import Comparison
from bodhi_exp.attacks.defences import Defence
from bodhi_exp.attacks.probing.labels import in_words
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.reporting.comparison.page import comparison_page
from bodhi_exp.reporting.comparison.table import Compared
from bodhi_exp.reporting.page import Page


def _setting(
    comparison: Comparison, defences: Mapping[str, Defence], shared: ClientSpec, facts: Mapping[str, float]
) -> list[str]:
    sentences = []
    if comparison.target:
        target = in_words(comparison.target, comparison.plain)
        sentences.append(f"Accuracy is that of a linear probe for {target}.")
    stages = shared.stages()
    if stages.has_codec:
        sentences.append(f"Every defence that has no codec of its own uses {stages.codec.label}.")
    if shared.redaction:
        sentences.append(f"Every defence that has no redaction of its own uses {shared.redaction.label}.")
    if tuned := [name for name, defence in defences.items() if defence.is_tuned]:
        sentences.append(
            f"For {', '.join(tuned)}, the model was tuned on {facts['tuning_questions']:,} questions about other "
            "images, and may gain by learning their usual answers."
        )
    if seen := facts["questions_on_pruner_images"]:
        sentences.append(
            f"The pruner was trained on the images of {seen:,} of the questions, which may flatter it."
        )
    return sentences


def _notes(defences: Mapping[str, Defence], facts: Mapping[str, float], *, on_vlm: bool) -> list[str]:
    notes = [f"A picture takes {facts['jpeg_bytes']:,.0f} bytes as a JPEG."]
    if any(defence.noise for defence in defences.values()):
        notes.append("Noise is a multiple of the standard deviation of the layer's clean tokens.")
    if on_vlm:
        notes.append("The accuracy's baseline is that of the question alone.")
    if on_vlm and "auc_question_only" in facts:
        notes.append(
            f"The question alone, which can shape a mask, gives an AUC of {facts['auc_question_only']:.2f}."
        )
    return notes


def frontier_page(
    compared: Compared,
    comparison: Comparison,
    defences: Mapping[str, Defence],
    shared: ClientSpec,
    facts: Mapping[str, float],
    model: str,
) -> Page:
    """Return the report.

    Args:
        shared: The client from which each defence starts.
        facts: The figures that all rows share.
    """
    on_vlm = comparison.plain.on_vlm
    asked = f" and {facts['questions']:,} questions" if on_vlm else ""
    setting = [f"The model is {model}. It was tested on {facts['images']:,} pictures{asked}."]
    setting += _setting(comparison, defences, shared, facts)
    plain = compared.table.iloc[0]
    if plain["accuracy_low"] <= plain["accuracy_baseline"]:
        setting.append(
            "Even with no defence the accuracy is not clearly above its baseline, so it says little here."
        )
    threats = [f"{attack.title}. {attack.threat}" for attack in comparison.attacks.values()]
    return comparison_page(compared, "frontier", setting, threats, _notes(defences, facts, on_vlm=on_vlm))
