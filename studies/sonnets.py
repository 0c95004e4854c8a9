"""The course report's own experiment: cross-entropy against DPO on sonnets, on real GPT-2."""

from gpt2 import LanguageModel, generate
from studies import plots
from studies.real import RealRuns
from studies.runner import stack_metrics
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_interval, format_metrics
from tasks.runs.directory import RunDirectory
from tasks.sonnet.results import compute_baseline_chrf, compute_poem_metrics
from tasks.sonnet.run import Sonnets

SAMPLES = 16  # of each dev opening. With one, chance alone moves chrF by more than a point.
METRICS_FILE = "many-samples.json"


def evaluate_best_model(task: Sonnets, directory: RunDirectory) -> None:
    """Evaluate the run's best model on new samples, which were not used to select it."""
    options = task.options
    poems = task.data.splits["dev"] * SAMPLES
    best = LanguageModel.from_pretrained(directory.model, options.device)
    prompts = [best.tokenizer.encode_prompt(poem.opening) for poem in poems]
    settings = options.max_new_tokens, options.get_sampling(), 1000 + options.seed, best.runtime
    endings = generate(best.model, best.tokenizer, prompts, *settings)
    generated = [
        poem.opening + best.tokenizer.decode_answer(ending)
        for poem, ending in zip(poems, endings, strict=True)
    ]
    metrics = {
        **compute_poem_metrics(generated, poems, task.data),
        "chrf_no_model": compute_baseline_chrf(poems, task.data.poems),
        "nll": directory.read_json("metrics.json")["dev"]["nll"],
    }
    directory.write_json(METRICS_FILE, metrics)


def run_on_gpt2(runs: RealRuns) -> StudyResult:
    """Does DPO gain the point of chrF that the report found, with the report's own recipe?"""
    experiments = {}
    for loss in ("ce", "dpo"):
        directories = runs.run_sonnets(
            evaluate_best_model, preset="report", loss=loss, kl_samples=0
        )
        experiments[loss] = stack_metrics(
            [directory.read_json(METRICS_FILE) for directory in directories]
        )
    ce, dpo = experiments.values()
    hypotheses = [
        Hypothesis("DPO has a higher chrF than cross-entropy", dpo["chrf"] - ce["chrf"]),
        *(
            Hypothesis(
                f"{loss} has a higher chrF than no model", dev["chrf"] - dev["chrf_no_model"]
            )
            for loss, dev in experiments.items()
        ),
    ]
    # chrF favours recall, so a longer poem scores higher whatever it says.
    lengths = dpo["length_ratio"] - ce["length_ratio"]
    figure, (left, right) = plots.create_panels(2)
    plots.plot_differences(
        left, {c.text: c.differences for c in hypotheses}, xlabel="points of chrF"
    )
    plots.plot_differences(
        right, {"dpo minus ce": lengths}, xlabel="length, as a share of the true one"
    )
    table = format_metrics(
        experiments, "chrf", "chrf_continuation", "chrf_no_model", "length_ratio", "nll"
    )
    return [
        table,
        f"Length ratio, dpo minus ce: {format_interval(lengths, '+')}.",
        format_hypotheses(hypotheses),
    ], figure


if __name__ == "__main__":
    main("sonnets", None, run_on_gpt2)
