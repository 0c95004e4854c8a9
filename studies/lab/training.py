"""One run: a loss learns from pairs, and the policy is measured exactly."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, Self

from data import InputError
from data.read_log import ReadLog
from studies.lab.evaluation import Curve, PolicyEvaluator
from studies.lab.laboratory import Laboratory
from studies.lab.pairs import DataConfig, build_examples, make_pairs
from studies.lab.policies import compute_policy
from studies.lab.rlhf import PolicyGradient
from tasks import preferences
from tasks.batches import Example, draw_batches
from tasks.losses import LOSSES
from tasks.options import Options
from tasks.trainer import Trainer

BATCH_SIZE = 64  # groups
STEPS = 64  # two passes over the usual data
LR = 1e-3


@dataclass(frozen=True)
class ExperimentConfig:
    """One side of a comparison: everything about a run but its seed."""

    loss: str
    options: dict[str, Any] = field(default_factory=dict)  # as for the scripts: lr, beta, swap...
    data: DataConfig = DataConfig()
    steps: int = STEPS
    checkpoints: tuple[int, ...] = ()  # measure after these steps too, besides the first and last
    on_training_pairs: bool = False  # measure there, rather than on the held-out prompts
    policy_gradient: bool = False  # rlhf.py trains instead, with this loss's pairs and β

    def replace_options(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    def replace_data(self, **settings: Any) -> Self:
        return replace(self, data=replace(self.data, **settings))

    def create_options(self, seed: int) -> Options:
        overrides: dict[str, Any] = {"loss": self.loss, "seed": seed, "lr": LR}
        return Options(**overrides | self.options)


def iterate_training_batches(
    lab: Laboratory, experiment: ExperimentConfig, seed: int
) -> Iterator[list[Example]]:
    """Full batches, epoch after epoch, so that the steps do not depend on the amount of data."""
    options = experiment.create_options(seed)
    loss = LOSSES[experiment.loss]
    groups = preferences.filter_pairs_for_loss(
        make_pairs(lab, experiment.data, seed, False), loss, options, ReadLog()
    )
    examples = build_examples(lab, preferences.apply_label_noise(groups, options, seed), loss.reads)
    if len(examples) < BATCH_SIZE:
        raise InputError("the reward hardly tells samples apart, so there are too few pairs")
    for epoch in count():
        batches = draw_batches(examples, BATCH_SIZE, seed, epoch)
        yield from (batch for batch in batches if len(batch) == BATCH_SIZE)


def run_experiment(lab: Laboratory, experiment: ExperimentConfig, seed: int) -> Curve:
    options = experiment.create_options(seed)
    scorer = lab.create_policy_scorer()
    trainer = Trainer(scorer, options)
    batches = iterate_training_batches(lab, experiment, seed)
    rlhf = None
    if experiment.policy_gradient:
        rlhf = PolicyGradient(lab, trainer, islice(batches, experiment.steps))
    evaluator = PolicyEvaluator(lab, options, experiment.data, experiment.on_training_pairs)
    curve = [{"step": 0} | evaluator.evaluate(evaluator.reference)]
    for step in range(1, experiment.steps + 1):
        learning_rate = trainer.get_learning_rate(step - 1, experiment.steps)
        if rlhf:
            rlhf.step(learning_rate)
        else:
            trainer.step(next(batches), learning_rate)
        if step in (*experiment.checkpoints, experiment.steps):
            policy = compute_policy(scorer.model, evaluator.prompts)
            curve.append({"step": step} | evaluator.evaluate(policy))
    return curve
