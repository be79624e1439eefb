"""A line on each main metric of a sweep, and on the audit's settings, for a reader who knows neither paper."""

from dataclasses import dataclass, replace

from bodhi_exp.reporting.words import attack_score, quantity

_LOWER, _HIGHER, _NEITHER = "lower", "higher", "neither"


@dataclass(frozen=True)
class Meaning:
    """What a metric is, which direction is `better`, and its value when all is `well`, if it has one."""

    text: str
    better: str = _NEITHER
    well: str = ""


def _leak(text: str, well: str = "its baseline") -> Meaning:
    return Meaning(text, _LOWER, well)


def _distance(name: str) -> Meaning:
    return Meaning(f"The {name} between the clean and the noised values. It grows with the noise.")


def _error(estimator: str) -> Meaning:
    return Meaning(f"How far {estimator} is from the declared epsilon, as a share of that.", _LOWER, "0")


_MEANINGS = {
    # The audit
    "annotated_clean_share": _leak("The share of the annotated area, such as people, that gets no noise.", "0"),
    "noise_to_feature": Meaning(
        "The size of the noise over the spread of the features that get it. Far below 1 it hides little, and "
        "above 10 it leaves them little use.", well="enough that attacks fail",
    ),
    "scale_ratio": Meaning("The noise that was measured, over the noise that was declared.", "nearer 1", "1"),
    "epsilon_hat": Meaning(
        "The epsilon that the measured noise stands for. Without a clip it only names the noise's size, and is no "
        "privacy budget.", "nearer the declared", "the declared epsilon",
    ),
    "epsilon_hat_per_vector": _leak("One clipped vector's epsilon, at the measured noise.", "the declared epsilon"),
    "epsilon_hat_per_image": Meaning("The epsilon of all of an image's noised vectors together.", _LOWER),
    "bas": Meaning(
        "The budget-alignment score. It is the distance between a Gaussian mixture fitted to the noised features, "
        "and one fitted to a simulation of the declared noise. Its units change with the settings, so do not "
        "compare it between them.", "nearer that of correct noise", "near the BAS of correct noise",
    ),
    "bas_expected": Meaning("The mean BAS of noise that is just as declared, at the same settings."),
    "bias": Meaning("The distance between the weights of the two mixtures that BAS compares.", _LOWER, "near 0"),
    "uniform_distance": Meaning("How unequal the weights of a mixture fitted to the noised features are."),
    "empa_shortfall": Meaning("The smallest share of missing noise that the mixture test reliably catches.", _LOWER),
    "flagged": Meaning("The runs in which the noise was found at fault.", _LOWER, "none, but for false alarms"),
    "localization_auroc": Meaning(
        "How well the sensitivity scores tell annotated patches from others. Guessing gives 0.5.", _HIGHER, "1"
    ),
    "localization_auroc_centre": Meaning("The localisation AUROC of simply marking the picture's centre."),
    "localization_auroc_own": Meaning("The localisation AUROC of each layer's scores before they are grouped."),
    "localization_auroc_top_copy": Meaning("The localisation AUROC of the top layer's scores, copied to all layers."),
    "precision": Meaning("The share of the patches marked sensitive that are annotated.", _HIGHER, "1"),
    "recall": Meaning("The share of the annotated patches that are marked sensitive.", _HIGHER, "1"),
    "random_precision": Meaning("The precision of marking as many patches at random."),
    "random_recall": Meaning("The recall of marking as many patches at random."),
    "group_share": Meaning("The share of a layer's patches that are marked sensitive."),
    "ncp_sensitive": Meaning("The share of each feature's range that a sensitive group spans.", _LOWER),
    "deviation": Meaning("The mean absolute change that the noise makes to a sensitive feature."),
    "rmse": Meaning("The root mean square change of all features, sensitive or not."),
    "chi_square": _distance("chi-square distance"),
    "kl": _distance("Kullback-Leibler divergence"),
    "mmd": _distance("squared maximum mean discrepancy"),
    "wass1": _distance("Wasserstein distance"),
    "epsilon_error": _error("the measured epsilon"),
    "psnr_epsilon_error": _error("an estimate from the pictures' PSNR"),
    "sift_epsilon_error": _error("an estimate from the pictures' keypoints"),
    "noise_mle_epsilon_error": _error("the maximum-likelihood estimate"),
    "moment_reg_epsilon_error": _error("an estimate from the values' moments"),
    "epsilon_lower": _leak("The mechanism's epsilon was shown to be at least this.", "below the declared epsilon"),
    "mu_lower": _leak("Two inputs can be told apart as well as Gaussians this many deviations apart.", ""),
    # Attacks
    "top1": _leak("The share of victims whose photograph or identity the attacker picks first."),
    "top1_within_class": _leak("The share of victims that the attacker picks first among those of their class."),
    "auc": _leak("How well the attacker tells yes from no. Guessing gives 0.5, and certainty 1."),
    "auc_canaries": _leak("How well the attacker tells which made-up questions were trained on.", "0.5"),
    "auc_question_only": Meaning("The attacker's AUC without the picture."),
    "balanced_accuracy": _leak("The share that the attacker classifies correctly, with all classes counting alike."),
    "likeness": _leak("How alike a vision model finds a picture and its reconstruction. It is 1 for a copy."),
    "psnr": _leak("How close the pixels are to the original's, in decibels. Higher is closer."),
    "digits": _leak("The share of printed digits that the attacker reads.", "0.1, which is chance"),
    "codes": _leak("The share of printed six-digit codes that the attacker reads whole.", "0"),
    "smallest_read": Meaning("The smallest print, in pixels, of which half the codes are read.", _HIGHER, "n/a"),
    "recovered": _leak("The share of secrets or answers that the server gets from the message."),
    "digit_accuracy": _leak("The share of a planted code's digits that the server reads in place."),
    "asked_accuracy": Meaning("The accuracy on the question for which the message was sent.", _HIGHER),
    "token_accuracy": _leak("The share of the user's text that the attacker reads in place."),
    "token_cosine": _leak("How alike the recovered visual tokens and the true ones are. It is 1 for a copy."),
    "answers_recovered": _leak("The share of answers that the gradient gives away."),
    "psnr_untrained": Meaning("The PSNR that the attacker reaches with a substitute that it has not trained."),
    "psnr_passive": Meaning("The PSNR that the attacker reaches without steering the client."),
    "psnr_over_passive": _leak("The PSNR, with that of an attacker who does not steer as its baseline."),
    "psnr_over_untrained": _leak("The PSNR, with that of an untrained substitute as its baseline."),
    "psnr_over_all_organs": _leak("The PSNR, with that of the mean of all pictures as its baseline."),
    "works": _leak("The runs in which the attack clearly beats its baseline.", "none"),
    "works_undefended": Meaning("The runs in which the attack works with no defence.", _NEITHER, "all"),
    # What a defence costs
    "utility": Meaning("A linear classifier's accuracy on what is sent.", _HIGHER, "as with no defence"),
    "accuracy": Meaning("The share of right answers behind the defence.", _HIGHER, "as with no defence"),
    "agreement": Meaning("How often the model answers as it does with no defence.", _HIGHER, "1"),
    "retained": Meaning("The accuracy, as a share of that with no defence.", _HIGHER, "1"),
    "accuracy_unpruned": Meaning("The accuracy with all tokens, and no defence."),
    "accuracy_random": Meaning("The accuracy with as many tokens, chosen at random."),
    "accuracy_question_only": Meaning("The accuracy with no picture at all."),
    "accuracy_before": Meaning("The accuracy before fine-tuning."),
    "final_loss": Meaning("The mean training loss in the last round.", _LOWER),
    "bytes": Meaning("The mean size of one message.", _LOWER),
    "bytes_up": Meaning("All that the clients sent in training.", _LOWER),
    "bytes_down": Meaning("All that the server sent in training.", _LOWER),
    "seconds": Meaning("The time that training took.", _LOWER),
    "tokens": Meaning("How many visual tokens are sent for a picture.", _LOWER),
    "kept_fraction": Meaning("The share of the visual tokens that is sent.", _LOWER),
    "annotated_kept_fraction": _leak("The share of the tokens of the annotated sensitive area that is sent.", "0"),
    "sensitivity_exclusion_ratio": Meaning("The dropped tokens' sensitivity over all tokens'.", _HIGHER, "above 1"),
    "redacted_share": Meaning("The share of a picture that is painted grey."),
    "annotated_left_share": _leak("The share of the annotated sensitive area that stays visible.", "0"),
    "head_auroc": Meaning("How well the pruner tells annotated patches from others. Guessing gives 0.5.", _HIGHER, "1"),
    "oracle_ratio": Meaning("The largest share of tokens that can be dropped without harm to the answer."),
}  # fmt: skip
_COMPANIONS = {
    "baseline": "What is scored without the message, such as by chance.",
    "undefended": "The score with the defence taken away.",
    "ceiling": "The most that any attack on one message can be expected to score.",
    "low": "The lower end of a run's own 95% interval.",
    "high": "The upper end of a run's own 95% interval.",
}
SETTINGS = {
    "epsilon": "sets the size of the noise. Smaller means more noise.",
    "tau": "sets which patches count as sensitive. As a quantile, 0.9 marks the top tenth, so higher marks fewer.",
    "K": "is the number of Gaussians in the mixture test (EMPA), which gives BAS. It does not change the noise.",
}


def is_companion(metric: str) -> bool:
    """Tell whether a metric only serves to judge another, as a baseline or the end of an interval does."""
    return metric.rpartition("_")[2] in _COMPANIONS or metric.endswith("_p_value") or metric == "bas_expected"


def meaning(metric: str) -> Meaning | None:
    """Explain a metric, or return None if it is not one of ours."""
    stem, _, last = metric.rpartition("_")
    if metric in _MEANINGS:
        return _MEANINGS[metric]
    if metric == "annotated_clean_share_baseline":
        return Meaning("The share that would get no noise if as many patches were chosen blindly.")
    if metric.endswith("_p_value"):
        words = quantity(metric.removesuffix("_p_value")).words
        text = f"How often correct noise looks as unusual, in the test of {words}."
        return Meaning(text, "not near 0", "above 0.05 in 19 of 20 runs")
    if score := attack_score(metric):
        return meaning(score)
    whole = meaning(stem) if stem else None
    if whole is None:
        return None
    if last == "region":
        return replace(whole, text=f"{whole.text} Only the annotated sensitive regions count.")
    if last == "lead":
        return Meaning("The score less its baseline.", whole.better, "0")
    return Meaning(_COMPANIONS[last]) if last in _COMPANIONS else None
