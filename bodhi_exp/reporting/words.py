"""Metrics and settings in words, and the values that each metric can take."""

import math
from dataclasses import dataclass, replace

CENTRALIZED = (
    "The decoder is not cut: one server holds all of it, and is sent the visual tokens and the text."
)
METHOD = (
    "The pictures under attack are the victims, and the baseline is what an attacker scores with no message. "
    "Intervals are 95% ones over the victims, and leave out the luck of which pictures the attacker learns from. "
    "An attack works if its lead over the baseline stays above 0 across its interval."
)
MEASURES = {"top1": "top-1", "likeness": "likeness", "psnr": "PSNR (dB)", "ssim": "SSIM", "auc": "AUC"}

_SHARES = {
    "accuracy": "accuracy", "accuracy_before": "accuracy before tuning", "accuracy_unpruned": "accuracy, unpruned",
    "accuracy_random": "accuracy, pruned at random", "accuracy_question_only": "accuracy from the question alone",
    "accuracy_sensitive": "accuracy on the most sensitive images", "balanced_accuracy": "balanced accuracy",
    "annotated_clean_share": "sensitive area without noise", "annotated_kept_fraction": "annotated tokens kept",
    "annotated_kept_fraction_random": "annotated tokens kept at random", "answers_recovered": "answers recovered",
    "auc": "attack AUC", "auc_question_only": "AUC from the question alone", "auc_mask_only": "AUC from the mask alone",
    "empa_shortfall": "smallest shortfall EMPA detects", "smallest_shortfall": "smallest shortfall the verdict detects",
    "false_alarm_rate": "false alarms", "inconclusive_rate": "inconclusive audits", "lowest_power": "lowest power",
    "interval_coverage": "coverage of the interval", "group_coverage": "share of the groups noised",
    "group_share": "share of patches in the groups", "head_auroc": "sensitivity head's AUROC",
    "kept_fraction": "share of tokens kept", "links": "share of links confirmed", "mask_overlap": "overlap of masks",
    "localization_auroc": "localisation AUROC", "localization_auroc_own": "AUROC of each layer's own scores",
    "localization_auroc_top_copy": "AUROC of the top layer's copy",
    "localization_auroc_centre": "AUROC of a centre prior", "precision": "precision",
    "recall": "recall", "random_precision": "precision of a blind choice",
    "random_recall": "recall of a blind choice", "restored_share": "share of variance restored",
    "oracle_ratio": "share the oracle drops", "top1": "attack's top-1", "top1_region": "top-1 region matching",
    "tpr_at_1": "TPR at 1% FPR", "tpr_at_10": "TPR at 10% FPR", "uniform_distance": "weights' distance from uniform",
    "utility": "linear probe's accuracy", "off_topic_hallucination": "off-topic questions answered",
    "off_topic_refusal": "off-topic questions refused", "recovered": "share recovered",
    "digit_accuracy": "digits read", "asked_accuracy": "accuracy on the question that was sent",
    "top1_within_class": "top-1 within a class", "token_accuracy": "text tokens read",
    "agreement": "answers unchanged", "auc_canaries": "attack AUC on canaries",
    "token_recall": "text tokens named", "digits": "digits read", "codes": "codes read whole",
}  # fmt: skip
_EVENTS = {
    "flagged": "audits flagged", "probe_caught": "weaker noise caught by EMPA", "works": "attack works",
    "works_undefended": "attack works undefended", "em_converged": "EM converged", "em_collapsed": "EM collapsed",
    "interval_reliable": "interval is reliable", "self_test": "self-test", "still_improving": "still improving",
}  # fmt: skip
_AMOUNTS = {
    "bas": "BAS", "bas_expected": "BAS of correct noise", "bias": "EMPA's bias", "chi_square": "chi-square",
    "kl": "K-L divergence", "mmd": "MMD", "rmse": "rMSE of the features", "wass1": "Wasserstein distance",
    "noise_mle": "NoiseMLE's epsilon", "moment_reg": "MomentReg's epsilon", "deviation": "mean absolute deviation",
    "bytes": "bytes in a message", "bytes_up": "bytes sent", "bytes_down": "bytes received", "tokens": "visual tokens",
    "epsilon_hat": "measured epsilon", "epsilon_declared": "declared epsilon", "epsilon_per_image": "epsilon per image",
    "epsilon_hat_per_vector": "measured epsilon per vector", "epsilon_hat_per_image": "measured epsilon per image",
    "epsilon_lower": "lower bound on epsilon", "mu_lower": "lower bound on mu",
    "epsilon_error": "relative error of epsilon", "scale_ratio": "measured / declared scale",
    "noise_to_feature": "noise / spread of features", "ncp_sensitive": "NCP of the sensitive group",
    "ncp_other": "NCP of the other vectors", "psnr": "PSNR (dB)", "psnr_region": "PSNR of the region (dB)",
    "retained": "accuracy / unpruned accuracy", "sensitivity_exclusion_ratio": "sensitivity exclusion ratio",
    "final_loss": "final training loss", "test_loss": "held-out loss", "test_loss_before": "loss before tuning",
    "seconds": "time (s)", "answer_ms": "time per answer (ms)", "images": "images", "questions": "questions",
    "images_encoded": "images encoded", "sensitive_vectors": "sensitive vectors", "loss": "loss",
    "psnr_epsilon_error": "relative error of PSNR's epsilon", "sift_epsilon_error": "relative error of SIFT's epsilon",
    "noise_mle_epsilon_error": "relative error of NoiseMLE", "moment_reg_epsilon_error": "relative error of MomentReg",
}  # fmt: skip
_SIGNED = {
    "gain": "change in accuracy", "ssim": "SSIM", "ssim_region": "SSIM of the region",
    "likeness": "likeness", "likeness_region": "likeness of the region",
    "token_cosine": "cosine with the true tokens", "lead_over_random": "lead over random pruning",
    "lead_over_unpruned": "lead over no pruning", "lead_over_question_only": "lead over the question alone",
}  # fmt: skip
_VARIANTS = {
    "baseline": "baseline",
    "undefended": "undefended",
    "low": "lower bound",
    "high": "upper bound",
    "ceiling": "ceiling",
}
_SCORES = (
    "top1", "top1_region", "likeness", "likeness_region", "psnr", "psnr_region", "digits", "codes", "auc",
    "auc_canaries", "recovered", "token_accuracy",
)  # fmt: skip
_SETTINGS = {
    "epsilon": "budget ε", "tau": "threshold τ", "K": "components K", "scale": "noise scale", "vlm": "VLM",
    "grouping.mdav": "MDAV", "grouping.ncp": "NCP", "grouping.links": "TDA's links", "grouping.k": "cluster size",
    "grouping.link_weight": "weight of the layer above", "mechanism.factor": "applied / declared scale",
    "task.noise_to_feature": "noise / spread of features", "pruning.ratio": "share of tokens dropped",
    "pruning.budget": "share of tokens kept", "pruning.alpha": "weight of utility", "dataset": "data set",
    "pruning.beta": "weight of sensitivity", "assessor.covariance": "covariance", "dataset.fold": "fold",
    "task.queries": "queries of each image",
}  # fmt: skip


@dataclass(frozen=True)
class Quantity:
    """A metric's name in words, and its range. An `event` is 0 or 1 in each run, so its mean is a rate."""

    words: str
    low: float = -math.inf
    high: float = math.inf
    event: bool = False


def attack_score(metric: str) -> str | None:
    """Return the score in a comparison's metric that is named after its attack, as "top1" in "reidentify_top1"."""
    return next((score for score in _SCORES if metric.endswith(f"_{score}")), None)


def quantity(metric: str) -> Quantity:
    """Describe a metric. One that we do not know keeps its own words, and may take any value."""
    for names, low, high in [(_EVENTS, 0, 1), (_SHARES, 0, 1), (_AMOUNTS, 0, math.inf), (_SIGNED, -1, 1)]:
        if metric in names:
            return Quantity(names[metric], low, high, names is _EVENTS)
    stem, _, last = metric.rpartition("_")
    if metric.endswith("_p_value"):
        return Quantity(f"p-value of {quantity(metric.removesuffix('_p_value')).words}", 0, 1)
    if stem and last == "lead":
        whole = quantity(stem)
        span = whole.high - whole.low
        return Quantity(f"{whole.words}, lead over the baseline", -span, span)
    if stem and last in _VARIANTS:
        whole = quantity(stem)
        return replace(whole, words=f"{whole.words}, {_VARIANTS[last]}")
    if score := attack_score(metric):
        attack, own = metric.removesuffix(f"_{score}").replace("_", " "), quantity(score)
        words = own.words.removeprefix("attack's ").removeprefix("attack ")
        return replace(own, words=f"{attack}: {words}")
    return Quantity(metric.replace("_", " "))


def setting_in_words(key: str) -> str:
    """Return a config key as a reader's words, such as "threshold τ" for `tau`."""
    return _SETTINGS.get(key) or key.replace(".", " ").replace("_", " ")


def capital(words: str) -> str:
    """Begin with a capital, unless the first word has its own spelling, as rMSE and p-value do."""
    first = words.partition(" ")[0]
    return words[:1].upper() + words[1:] if first.islower() and not first.startswith("p-") else words


def listed(items: list[str]) -> str:
    """Join words as a sentence does: "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
