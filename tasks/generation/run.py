"""The run function of every task that writes text. Read it from top to bottom."""

from typing import Any

from data import InputError
from gpt2 import GPT2
from gpt2.fast.checks import verify_and_prepare_model
from tasks.generation.generator import TextGenerator, load_prompt_format
from tasks.generation.hashing import hash_json
from tasks.generation.task import GenerationTask, Models
from tasks.options import GenerationOptions
from tasks.runs.directory import RunDirectory
from tasks.runs.monitor import TrainingMonitor
from tasks.runs.run import Run
from tasks.runs.trainers import trainer_for
from tasks.scoring import TextScorer


def train_language_model(task: GenerationTask, options: GenerationOptions) -> RunDirectory:
    """Load the model, train it, and write the results of the best epoch.

    Args:
        task: Supplies the examples and the metrics.
        options: The settings of the run.

    Returns:
        The run's directory.
    """
    check_prompt_length(task, options.prompt)
    log_replaced_chat_template(task, options.model)
    answer_hashes = {split: hash_json(answers) for split, answers in task.answers.items()}
    run = Run(
        options,
        task.files,
        task.read_log,
        task.inputs,
        extra_config={"answers_sha256": answer_hashes} if answer_hashes else {},
        reward_sha256=task.reward_hashes,
    )
    if not run.start():  # a dry run, or a run that has already finished
        return run.directory

    with run.open():
        model = run.load_model(task.get_starting_model(run.directory), decodes=True)
        policy = TextGenerator(
            scorer=TextScorer(model, run.runtime, options.token_budget),
            tokenizer=task.tokenizer,
            sampling=options.get_sampling(),
            max_new_tokens=options.max_new_tokens,
            seed=options.seed,
        )
        models = Models(policy, run)
        task.prepare(policy, run.directory)
        if task.loss.reference:
            run.add_reference_scores(task.dev_pairs, policy.scorer, "dev")

        if options.epochs:
            train_rounds(task, options, models, run)
        else:
            run.directory.write_model(policy.export_model(task.prompt_format, task.writes_sonnets))
        run.finish_training()

        if run.is_main_process:
            if not run.best_is_last:
                best_model = GPT2.from_pretrained(run.directory.model)
                verify_and_prepare_model(best_model, run.runtime, decodes=True)
                models.policy = policy.replace_model(best_model)
            write_results(task, options, models, run)
    return run.directory


def train_rounds(
    task: GenerationTask, options: GenerationOptions, models: Models, run: Run
) -> None:
    """Train `models.policy` for `options.rounds` rounds, starting at the checkpoint of `run`.

    In each round, `task` builds examples and the trainer takes `options.epochs` passes over them.
    """
    policy = models.policy
    trainer = trainer_for(policy.scorer, options)
    with TrainingMonitor(run, trainer, options.rounds) as monitor:
        for round_index in range(run.state.round_index, options.rounds):
            examples, pairs = task.build_examples(round_index, policy, run.directory)
            if not examples and trainer.global_step == 0:
                raise InputError(
                    f"Round 1 produced 0 preference pairs: all {options.samples} samples of each "
                    "prompt have equal rewards. Increase --samples or --temperature "
                    f"(now {options.temperature}), or let the reward give partial credit."
                )
            if pairs is not None:
                run.record_pairs(pairs, round_index)
            if task.loss.reference:
                run.add_reference_scores(examples, policy.scorer, str(round_index))

            epochs = [examples] * options.epochs
            with monitor.track_round(epochs) as first_step:
                evaluate_if_due(task, models, monitor)
                for step in trainer.iterate_steps(epochs, first_step, round_index, options.rounds):
                    monitor.log_and_checkpoint(step)
                    evaluate_if_due(task, models, monitor)


def evaluate_if_due(task: GenerationTask, models: Models, monitor: TrainingMonitor) -> None:
    """Run the evaluations of `task` that `monitor` asks for, and save the best of `models`."""
    policy = models.policy
    if monitor.is_subset_evaluation_due:
        monitor.record_subset_evaluation(task.evaluate_dev_subset(policy, monitor.dev_subset_size))
    if monitor.is_epoch_evaluation_due:
        score, metrics = task.evaluate(models)
        is_best = monitor.record_epoch_evaluation(score, metrics)
        if is_best:
            monitor.save_best_model(policy.export_model(task.prompt_format, task.writes_sonnets))


def write_results(
    task: GenerationTask, options: GenerationOptions, models: Models, run: Run
) -> None:
    """Write the predictions of `models` on `task` and on `options.prompt`, and finish `run`."""
    metrics: dict[str, dict[str, Any]] = {}
    report_sections: dict[str, Any] = {}
    for split in sorted(task.inputs):
        results = task.predict(split, models, run.directory)
        run.directory.write_lines(f"predictions/{split}.jsonl", results.predictions)
        if results.metrics:
            metrics[split] = results.metrics
        report_sections.update(results.report_sections)
    if options.prompt:
        prompt = task.format_prompt(options.prompt)
        run.write_prompt_completion(task.complete_prompt(prompt, models.policy))
    run.finish(metrics, **report_sections)


def check_prompt_length(task: GenerationTask, prompt: str | None) -> None:
    """Refuse, before training, a `--prompt` that leaves the model of `task` no room to answer."""
    if not prompt:
        return
    token_count = len(task.tokenizer.encode(task.format_prompt(prompt)))
    if token_count >= task.config.context:
        raise InputError(
            f"--prompt has {token_count} tokens; expected fewer than the model's context of "
            f"{task.config.context}"
        )


def log_replaced_chat_template(task: GenerationTask, model: str) -> None:
    """Say so if `task` trains in another chat format than the template that `model` came with."""
    saved_format = load_prompt_format(model)
    has_same_format = saved_format is not None and saved_format.chat
    if task.prompt_format.chat and task.tokenizer.chat_template and not has_same_format:
        task.read_log.add(
            f"{model} has its own chat template. This run replaces it with the format that it "
            "trains on, 'User: ... Assistant:'."
        )
