import dataclasses

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from data import InputError
from studies import data_size, dynamics, frontier, noise, real, runner, sonnets, ties, tpo_settings
from studies.lab.pairs import DataConfig
from studies.lab.training import ExperimentConfig, run_experiment
from studies.runner import MATCHED_KL, TUNING_SEEDS, Runner
from studies.study import run_study
from studies.verdicts import Hypothesis, compute_interval
from tasks.losses import LOSSES
from tasks.runs import report

SHORT = ExperimentConfig("dpo", data=DataConfig(groups=128), steps=2)


@pytest.mark.parametrize(
    ("differences", "expected_sign", "verdict"),
    [
        ([1.0, 1.1, 0.9], "higher", "held"),
        ([1.0, 1.1, 0.9], "lower", "did not hold"),
        ([1.0, 1.1, 0.9], "same", "did not hold"),
        ([1.0, -1.0, 0.5], "higher", "undecided"),
        ([1.0, -1.0, 0.0], "same", "undecided"),
        ([0.001, 0.002, 0.001], "same", "held"),
        ([1.0, 1.1, np.nan], "higher", "undecided"),
    ],
)
def test_the_verdict_follows_from_the_interval(differences, expected_sign, verdict):
    assert Hypothesis("", np.array(differences), expected_sign).verdict == verdict


def test_the_interval_is_students_t_interval():
    values = np.array([0.3, 0.1, 0.7, 0.2])
    mean, half_width = compute_interval(values)
    assert (mean - half_width, mean + half_width) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_a_run_is_cached_until_its_loss_is_edited(lab, monkeypatch):
    calls = []
    monkeypatch.setattr(
        runner,
        "run_experiment",
        lambda *overrides: calls.append(overrides) or run_experiment(*overrides),
    )
    first = runner.load_or_run_experiment(lab, SHORT, 7)
    again = runner.load_or_run_experiment(
        lab, SHORT.replace_options(beta=0.1, swap=0), 7
    )  # the defaults
    assert len(calls) == 1 and again[-1] == first[-1]
    dpo = LOSSES["dpo"]
    edited = dataclasses.replace(dpo, function=lambda pairs, beta: -dpo.function(pairs, beta=beta))
    monkeypatch.setitem(LOSSES, "dpo", edited)
    assert runner.load_or_run_experiment(lab, SHORT, 7)[-1]["reward"] < first[-1]["reward"]


def test_matching_and_tuning_on_runs_with_known_results(lab_out, monkeypatch):
    seeds = set()

    def run_stub(lab, experiment, seed):
        seeds.add(seed)
        options = experiment.create_options(seed)
        kl = options.lr * (70 if options.beta < 2 else 1)  # the largest β never gets there
        return [{"kl": kl, "reward": options.beta * kl**0.5}]

    monkeypatch.setattr(runner, "load_or_run_experiment", run_stub)
    runs = Runner(lab_out, range(2), processes=1)
    experiment = runs.tune("dpo")
    assert experiment.options == {"beta": 1.0, "lr": 0.004} and seeds == {*TUNING_SEEDS}
    matched = runs.run_matched({"near": experiment, "far": experiment.replace_options(beta=3.0)})
    assert matched["near"]["reward"] == pytest.approx([MATCHED_KL**0.5] * 2)
    assert np.isnan(matched["far"]["reward"]).all()


@pytest.mark.parametrize("study", [frontier, ties, noise, data_size, tpo_settings, dynamics])
def test_a_study_reports_the_difference_between_stubbed_runs(
    study, lab, lab_out, monkeypatch, capsys
):
    """In the stub, every metric is about 0.1 higher for a loss with a gold term or with ties."""
    names = run_experiment(lab, dataclasses.replace(SHORT, steps=1, on_training_pairs=True), 0)[-1]

    def run_stub(lab, experiment, seed):
        loss, lr = LOSSES[experiment.loss], experiment.options.get("lr", 0.001)
        value = 0.1 * (loss.has_nll_term or loss.ties) * (1 + seed % 2 / 50)
        end = dict.fromkeys(names, value) | {"kl": 200 * lr}
        return [dict.fromkeys(names, 0.0), *[end] * (len(experiment.checkpoints) + 1)]

    monkeypatch.setattr(runner, "load_or_run_experiment", run_stub)
    monkeypatch.setattr(Figure, "savefig", lambda self, path, dpi: path.touch())
    run_study(
        "stubbed",
        study.run_in_lab,
        arguments=["--seeds", "2", "--processes", "1", "--out", str(lab_out)],
    )
    hypothesis = {
        frontier: "TPO beats DPO",
        ties: "closest: dpo-rk is better than DPO",
        noise: "TPO beats DPO",
        data_size: "128 groups: TPO beats dpo",
        tpo_settings: "TPO beats CPO",
        dynamics: "ce on chosen: the chosen answers' log-probability falls",
    }[study]
    verdict = "did not hold" if study is dynamics else "held"
    text = (lab_out / "stubbed.md").read_text(encoding="utf-8")
    assert f"{hypothesis} | +0.101 ± 0.013 | {verdict} |" in text
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("study", "arguments", "cause"),
    [
        (ties, "--seeds 1", "at least 2"),
        (ties, "--processes 0", "at least 1"),
        (ties, "--size quick --model gpt2", "--model has no effect"),
        (ties, "--size full --processes 2", "--processes has no effect"),
        (frontier, "--size full", "laboratory only"),
        (sonnets, "--size quick", "real GPT-2 only"),
    ],
)
def test_an_option_without_an_effect_is_refused(study, arguments, cause):
    parts = (getattr(study, name, None) for name in ("run_in_lab", "run_on_gpt2"))
    with pytest.raises(InputError, match=cause):
        run_study("study", *parts, arguments.split())


@pytest.fixture
def tiny_runs(tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render_chart", lambda *_, **__: "")
    common = {
        "model": str(tiny_model_path),
        "device": "cpu",
        "precision": "fp32",
        "max_new_tokens": 4,
    }
    return real.RealRuns(tmp_path, [0, 1], common)


def test_the_steering_studies_share_their_runs(tiny_runs, tmp_path, monkeypatch, capsys):
    (tmp_path / "prompts.txt").write_text("The day\nA rose\nMy love\nThy eyes\n", encoding="utf-8")
    (tmp_path / "dev.txt").write_text("The night\nA song\n", encoding="utf-8")
    (tmp_path / "reward.py").write_text(
        "def length(prompt, answer):\n    return len(answer) / 20\n"
    )
    tiny_runs.common |= {"prompts": tmp_path / "prompts.txt", "dev": tmp_path / "dev.txt"}
    tiny_runs.common |= {"reward": f"{tmp_path / 'reward.py'}:length", "batch_size": 1}
    monkeypatch.setattr(ties, "REAL_BETAS", (0.1,))
    texts = ["\n".join(study.run_on_gpt2(tiny_runs)[0]) for study in (ties, noise, dynamics)]
    assert capsys.readouterr().out.count("Running") == 22
    assert "| dpo-rk is better than DPO |" in texts[0] and "TPO loses less than dpo" in texts[1]
    assert "The chosen answers' log-probability falls" in texts[2]
    assert len([*tiny_runs.directory.path.glob("*/samples.jsonl")]) == 2
    dpo, tpo = (
        (tiny_runs.directory.path / f"steering,{name}" / "preferences.jsonl").read_bytes()
        for name in ("loss=dpo,seed=0,swap=1.0,triples=True", "loss=tpo,seed=0,swap=1.0")
    )
    assert dpo == tpo


def test_the_reports_experiment_reports_length_and_the_baseline(
    tiny_runs, sonnet_data_directory, monkeypatch
):
    monkeypatch.setattr(sonnets, "SAMPLES", 2)
    tiny_runs.common |= {"data_dir": sonnet_data_directory, "epochs": 1, "limit": 2}
    (table, _, hypotheses), _ = sonnets.run_on_gpt2(tiny_runs)
    assert "chrf_no_model" in table and "length_ratio" in table
    row = next(
        line for line in hypotheses.splitlines() if "ce has a higher chrF than no model" in line
    )
    assert "did not hold" in row  # four tokens are no poem
