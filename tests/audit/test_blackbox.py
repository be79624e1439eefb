"""`audit_mechanism`, against mechanisms whose true budgets are known."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import bodhi_exp
from benchmarks.mechanisms import CORRECT, FAULTY, gaussian, laplace
from bodhi_exp.attacks.scoring.ceiling import Ceiling
from bodhi_exp.audit.blackbox.bounds import epsilon_bound, gaussian_epsilon, mu_bound, upper_rate
from tests.training.small import on_disk


@pytest.mark.parametrize(
    ("errors", "trials", "epsilon", "mu"),
    [(309, 1000, 0.669206, 0.832184), (100, 1000, 1.989695, 2.347097), (0, 10_000, 7.904823, 6.750386)],
)
def test_the_bounds_equal_known_answers(errors, trials, epsilon, mu):
    rate = upper_rate(errors, trials, 0.05)
    assert (epsilon_bound(rate, rate, 1e-5), mu_bound(rate, rate)) == pytest.approx((epsilon, mu), abs=1e-6)


def test_a_gaussian_curves_epsilon_and_ceiling_equal_known_answers():
    assert [gaussian_epsilon(mu, 1e-5) for mu in (0.5, 1, 2)] == pytest.approx(
        [1.993091, 4.377178, 9.997256], abs=1e-5
    )
    assert [Ceiling("gaussian", 1).on_success(1 / n) for n in (10, 100)] == pytest.approx(
        [0.389144, 0.092362], abs=1e-6
    )
    assert Ceiling("laplace", 1).on_success(0.1) == pytest.approx(
        math.e / (math.e + 9)
    )  # as randomised response gets


def test_correct_mechanisms_get_bounds_just_below_their_budgets():
    first, second = (
        bodhi_exp.audit_mechanism(laplace),
        bodhi_exp.audit_mechanism(gaussian, epsilon=4.38, delta=1e-5),
    )
    assert first.verdict == second.verdict == "not_refuted"
    assert [finding[:32] for finding in first.findings + second.findings] == [
        "The verdict is for finite inputs"
    ] * 2
    assert 0.88 < first.epsilon_lower <= 1 and 0.9 < second.mu_lower <= 1
    assert bodhi_exp.audit_mechanism(laplace) == first != bodhi_exp.audit_mechanism(laplace, seed=1)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_mechanism_is_seldom_called_violated(name):
    mechanism, declared = CORRECT[name]
    tight = name == "randomised response"  # its budget is reached exactly, so chance does refute it at times
    shape, seeds = (1, 60) if tight else (8, 8)
    results = [
        bodhi_exp.audit_mechanism(mechanism, shape, trials=1000, seed=seed, **declared)
        for seed in range(seeds)
    ]
    assert np.mean([result.verdict == "violated" for result in results]) <= 0.05


def test_rows_that_share_harmless_randomness_are_counted_one_call_at_a_time():
    mechanism = CORRECT["Laplace, on a random half that a batch shares"][0]
    result = bodhi_exp.audit_mechanism(mechanism, 4, trials=6000)
    assert result.verdict == "not_refuted" and "one input in each call" in result.findings[-1]


def test_with_nothing_to_find_the_bounds_are_zero():
    result = bodhi_exp.audit_mechanism(lambda x: np.random.normal(size=(len(x), 3)), trials=2000)
    assert result.epsilon_lower == result.mu_lower == 0


@pytest.mark.parametrize("name", FAULTY)
def test_each_fault_is_caught_with_its_cause_and_its_inputs(name):
    mechanism, declared, cause = FAULTY[name]
    result = bodhi_exp.audit_mechanism(mechanism, trials=2000 if "batch" in name else 20_000, **declared)
    assert result.verdict == "violated" and cause in " ".join(result.findings), result.findings
    assert [x.shape for x in result.inputs] == [(64,)] * 2 and not torch.equal(*result.inputs)


def test_the_inputs_really_show_the_violation_and_the_limit_of_the_trials_is_stated():
    mechanism = FAULTY["no clip"][0]
    result = bodhi_exp.audit_mechanism(mechanism, trials=1000)
    first, second = (mechanism(x[None]) for x in result.inputs)
    assert (first - second).abs().max() > 100 and "can show no epsilon above 6.04" in result.findings[-1]


def test_too_little_gaussian_noise_at_a_small_epsilon_is_pointed_out_and_refuted_given_mu():
    def weak(x):
        return gaussian(x, sigma=5.5)  # epsilon 1 needs 7.46

    assert "If the noise is Gaussian" in bodhi_exp.audit_mechanism(weak, delta=1e-5).findings[0]
    assert bodhi_exp.audit_mechanism(weak, delta=1e-5, mu=2 / 7.46).verdict == "violated"


def test_a_mechanism_may_work_in_place_refuse_large_inputs_and_change_the_shape():
    def bounded(x):
        assert x.abs().max() <= 3
        return x.mean(dim=(1, 2)).add_(torch.distributions.Laplace(0, 3.0).sample([len(x)])).numpy()

    result = bodhi_exp.audit_mechanism(bounded, (2, 3), trials=5000)
    assert 1.6 < result.epsilon_lower <= 2 and "refused 8 of the pairs" in result.findings[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mechanism": 3, "epsilon": 0, "trials": 5}, r"(?s)module or a function.*epsilon=0.*trials=5"),
        ({"shape": (0,)}, "shape="),
        ({"mechanism": lambda x: x[0]}, "one row for each"),
        ({"mechanism": lambda x: (x, x)}, "returned a tuple"),
        ({"pairs": [torch.zeros(3)]}, "not two inputs"),
        ({"pairs": [(torch.zeros(3), torch.zeros(4))]}, "has the shapes"),
        ({"pairs": []}, "pairs is empty"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bodhi_exp.audit_mechanism(**{"mechanism": laplace, **arguments})


def test_the_manuals_examples_give_what_it_says(capsys):
    page = (Path(__file__).parents[2] / "docs/reference/black-box.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    for example in examples:
        exec(example, {})
    said = re.findall(r"^(?:violated|not_refuted)", capsys.readouterr().out, re.M)
    assert said == re.findall(r"# (violated|not_refuted)", "".join(examples)) and len(said) > 2


def test_the_task_fails_a_ci_job_only_for_a_violation(bodhi):
    options = [
        "task=audit_mechanism",
        "clip_norm=1",
        "calibration=analytic",
        "epsilon=1",
        "fail_on_violation=true",
        "task.trials=5000",
    ]
    right, wrong = bodhi(*options, "mechanism=laplace"), bodhi(*options, "mechanism.adjacency=zero")
    assert (right.status, right.metrics["verdict"], wrong.status) == (0, "not_refuted", 1)
    assert "Warning" not in right.output and "Likely cause" in wrong.output
    assert pd.read_csv(wrong.folder / "inputs.csv").shape == (64, 2)
    gaussians = ["-m", *options, "delta=1e-5", "mechanism=gaussian", "mechanism.adjacency=replace,zero"]
    assert pd.read_csv(bodhi(*gaussians).folder / "cells.csv").verdict.tolist() == ["not_refuted", "violated"]
    from_zeros = bodhi(*options, "adjacency=zero", "task.trials=20000").metrics
    assert from_zeros["verdict"] == "not_refuted" and from_zeros["epsilon_lower"] > 0.85
    assert "for one vector" in bodhi(*options, "task.shape=[4,16]").output
    plain = ["mechanism=none", "~mechanism.family", "mechanism._target_=torch.nn.Dropout", "task.trials=500"]
    assert bodhi("task=audit_mechanism", *plain).metrics["verdict"] == "violated"


def test_an_attack_and_the_frontier_give_the_ceiling_only_where_it_holds(run_task, tmp_path_factory):
    clipped = [*on_disk(tmp_path_factory, 12), "mechanism=gaussian", "clip_norm=1"]
    result = run_task("task=attack", *clipped, "scale=16")
    metrics = result.metrics
    assert metrics["ceiling_mu"] == 2 * 64**0.5 / 16 and "top-1 is at most" in " ".join(result.output.split())
    assert (
        metrics["top1_low"]
        < metrics["top1_ceiling"]
        == pytest.approx(stats.norm.cdf(stats.norm.ppf(1 / 12) + 1))
    )
    with_text = "attack=attribute attack.question=null attack.attribute=yes_no"
    for uncovered in ("pruning=divprune", "mechanism=skipped_clip", "paradigm=split", with_text):
        metrics = run_task("task=attack", *clipped, "scale=16", *uncovered.split()).metrics
        assert "conclusion" in metrics and not any("ceiling" in name for name in metrics)
    others = [
        f"task.defences.{name}=null"
        for name in ("random", "fixed", "divprune", "dtp", "dtp_blanked", "dtp_noise")
    ]
    few = ["task.defences.noise.noise=[8]", "task.attacks.inversion=null", "task.attacks.attribute=null"]
    assert (
        ", ceiling "
        in (run_task("task=frontier", *clipped, *others, *few).folder / "summary.html").read_text()
    )
