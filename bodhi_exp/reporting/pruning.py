"""The report of `task=prune`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bodhi_exp.client.summary import by_kind, comparison
from bodhi_exp.reporting.figures import drawn, legend_below, literal, panels, series_style
from bodhi_exp.reporting.page import Block, Chart, Table
from bodhi_exp.reporting.tables import format_fixed

Runs = Sequence[pd.DataFrame]

_STEPS = {
    "vision_encoder": "The model's vision encoder",
    "sensitivity_encoder": "DINOv2, for sensitivity",
    "question_encoder": "The text tower, for the question",
    "selection": "Choosing the tokens, with any networks of the policy",
    "redaction": "Redaction",
    "gathering": "Gathering them",
    "blanking_and_encoding": "Blanking, and the vision encoder again",
    "decoder": "The decoder",
    "decoder_unpruned": "The decoder without pruning, for comparison",
}


def _interval(row: Mapping[Any, Any], name: str, sign: str = "") -> str:
    value, low, high = (row.get(name + end) for end in ("", "_low", "_high"))
    return format_fixed(value, low, high, f"{sign}.3f")


def lead(metrics: Mapping[str, Any], model: str, stages: Sequence[str]) -> list[str]:
    """Return the sentences that open the report. `stages` describes what every policy's row shares."""
    leads = f"the better question-only baseline is {_interval(metrics, 'lead_over_question_only', '+')}"
    if metrics["kept_fraction"] < 1 or metrics["decoder_tokens"] < metrics["tokens"]:
        leads += f", and over random pruning {_interval(metrics, 'lead_over_random', '+')}"
    sentences = [
        f"With {metrics['kept_fraction']:.0%} of the visual tokens, accuracy is "
        f"{_interval(metrics, 'accuracy')} on {metrics['questions']:,} questions about "
        f"{metrics['images']:,} images. With no defence, it is {metrics['accuracy_unpruned']:.3f}.",
        f"The lead over {leads}. Brackets are 95% intervals, paired by question and clustered by image.",
    ]
    if metrics["decoder_tokens"] < metrics["tokens"]:
        sentences.append(
            "This policy drops tokens inside the decoder, so all are sent. A layer gets "
            f"{metrics['decoder_tokens']:.1f} on average, and the other policies are compared at that number."
        )
    if "lead_over_shuffled_question" in metrics:
        sentences.append(
            "Shown another image's question, at the same token counts, the policy scores "
            f"{metrics['accuracy_shuffled_question']:.3f}, so the true question gains "
            f"{_interval(metrics, 'lead_over_shuffled_question', '+')}."
        )
    sentences += [f"The model is {model}, and a message takes {metrics['bytes']:,.0f} bytes.", *stages]
    if stages:
        sentences.append(
            'In the tables, every policy\'s row includes that. The row "unpruned" has no defence at all.'
        )
    if metrics["images"] < 30:
        sentences.append("With so few images the intervals are rough: draw no conclusion from them.")
    if seen := metrics["questions_on_training_images"]:
        sentences.append(
            f"Warning: {seen:,} of the questions are about images that the pruner was trained on, "
            "which flatters it. Evaluate on other images, or train with task.folds=5."
        )
    if shared := metrics.get("images_in_other_subsets"):
        sentences.append(f"{shared:,} of the images are also in the data set's other official subsets.")
    return [*sentences, "This measures accuracy, and says nothing of privacy: task=attack tests that."]


def _readable(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "policy": row["policy"],
            "tokens": f"{row['tokens']:.1f}"
            + (f", {row['decoder_tokens']:.1f} in a layer" if row["decoder_tokens"] < row["tokens"] else ""),
            "bytes": round(row["bytes"]),
            "accuracy": _interval(row, "accuracy"),
            "of unpruned": "n/a" if pd.isna(row["retained"]) else f"{row['retained']:.1%}",
            f"lead of {table['policy'].iloc[0]}": _interval(row, "lead", "+"),
        }
        for row in table.to_dict("records")
    )


def _exposure(name: str, heading: str, table: pd.DataFrame) -> list[Block]:
    """Return the table of what is sent of the sensitive regions, if a head or masks can tell."""
    titles = {
        "sensitivity_exclusion_ratio": "exclusion ratio",
        "annotated_kept_fraction": "annotated tokens sent",
    }
    known = {column: title for column, title in titles.items() if table[column].notna().any()}
    frame = pd.DataFrame(
        {"policy": row["policy"], "tokens": f"{row['tokens']:.1f}"}
        | {title: _interval(row, column) for column, title in known.items()}
        for row in table.to_dict("records")
    )
    caption = (
        "The exclusion ratio is the mean sensitivity of the dropped tokens over that of all, by the pruner's "
        "own head. Annotated tokens are those that a mask covers by half or more; one that is merged into "
        "another counts as sent."
    )
    return [Table(name, heading, frame, caption)] if known else []


@drawn
def accuracy_chart(table: pd.DataFrame, references: int) -> Figure:
    """Draw accuracy against tokens. The table's last `references` rows become level lines."""
    figure, (axis,) = panels(height=2.4)
    inside = (table["decoder_tokens"] < table["tokens"]).any()
    table = table.assign(tokens=table["decoder_tokens"])
    pruned, levels = table.iloc[:-references], table.iloc[-references:]
    for index, (name, part) in enumerate(pruned.groupby("policy", sort=False)):
        part = part.sort_values("tokens")
        style, width = series_style(index), 2 if index == 0 else 1
        axis.plot(part["tokens"], part["accuracy"], label=literal(name), linewidth=width, **style)
        if index == 0:
            axis.vlines(
                part["tokens"], part["accuracy_low"], part["accuracy_high"], color=style["color"], alpha=0.5
            )
    for row, dashes in zip(levels.to_dict("records"), ["-", ":", "--"], strict=False):
        axis.axhline(
            row["accuracy"], color="grey", linestyle=dashes, linewidth=1, label=row["policy"], zorder=0
        )
    words = "Visual tokens in a decoder layer, on average" if inside else "Visual tokens sent"
    axis.set(xlabel=words, ylabel="Accuracy", xlim=(0, 1.02 * table["tokens"].max()))
    legend_below(figure, *axis.get_legend_handles_labels())
    return figure


def comparison_blocks(groups: Sequence[Runs], references: Runs) -> list[Block]:
    """Return the tables and the chart that compare policies at equal numbers of tokens.

    Args:
        groups: For each budget, the per-question records of the tested policy and then of its rivals.
        references: The records of the unpruned model and of the question-only baselines.
    """
    table = comparison(groups, references)
    chart = accuracy_chart(table, len(references))
    caption = "Peers get the tested policy's mean number of tokens, rounded."
    blocks: list[Block] = [
        Table("comparison_text", "Policies at equal token counts", _readable(table), caption),
        Table("comparison", "", table),
        *_exposure("exposure_text", "Sensitive regions", table.iloc[: -len(references)]),
        Chart("accuracy", "Accuracy against tokens", chart, "Bars are 95% intervals."),
    ]
    if references[0]["kind"].nunique() > 1:
        # Kinds can be the user's own text.
        blocks.append(
            Table("kinds", "Accuracy by kind of question", by_kind([*groups[0], *references]), private=True)
        )
    return blocks


def subset_blocks(runs: Runs, references: Runs) -> list[Block]:
    """Return the tables that compare the policies on the most sensitive images alone."""
    table = comparison([runs], references)
    caption = f"The {runs[0]['image_digest'].nunique()} most sensitive images: {len(runs[0])} questions."
    return [
        Table("sensitive_subset_text", "The sensitive subset", _readable(table), caption),
        Table("sensitive_subset", "", table),
        *_exposure(
            "sensitive_subset_exposure_text", "Sensitive regions of that subset", table.iloc[: len(runs)]
        ),
        Table("sensitive_subset_kinds", "", by_kind([*runs, *references]), private=True),
    ]


def off_topic_blocks(rates: pd.DataFrame, replies: pd.DataFrame) -> list[Block]:
    """Return the table of how off-topic questions were treated, and a private file of the replies."""
    caption = (
        "As in the paper, every answer that is not a refusal counts as a hallucination, although another "
        "image's question can have a true answer. The prompt asks for brevity, which discourages refusals."
    )
    answers = replies[["policy", "image", "kind", "question", "prediction", "tokens"]]
    return [
        Table("off_topic", "Off-topic questions", rates, caption),
        Table("off_topic_records", "", answers, private=True),
    ]


def latency_block(steps: Mapping[str, float], dtype: str, device: str) -> Table:
    """Return the table of each step's milliseconds for one question."""
    frame = pd.DataFrame({"step": [_STEPS[step] for step in steps], "milliseconds": list(steps.values())})
    return Table(
        "latency", "Latency of one question", frame, f"Medians with no cache and no batch: {device}, {dtype}."
    )


def record_blocks(groups: Sequence[Runs], references: Runs, shuffled: Runs) -> list[Block]:
    """Return every run's per-question records, as private CSV files that the page does not show."""

    def with_policy_first(runs: Runs) -> pd.DataFrame:
        frame = pd.concat([run.assign(mean_tokens=run["tokens"].mean()) for run in runs])
        return frame[["policy", "mean_tokens", *frame.columns.drop(["policy", "mean_tokens"])]]

    everything = [*(run for group in groups for run in group), *references]
    blocks: list[Block] = [
        Table("records", "", groups[0][0].drop(columns="policy"), private=True),
        Table("records_compared", "", with_policy_first(everything[1:]), private=True),
    ]
    if shuffled:
        blocks.append(Table("records_shuffled_question", "", with_policy_first(shuffled), private=True))
    return blocks
