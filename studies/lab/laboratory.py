"""What every run starts from: the table of rewards and the reference model."""

import ast
import hashlib
from copy import deepcopy
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from data import InputError
from gpt2 import GPT2, Config, Runtime
from studies.lab import couplets
from studies.lab.couplets import ANSWERS, LENGTHS, PROMPTS, TRAINING, encode, encode_answer
from studies.lab.policies import compute_optimal_policy, compute_policy
from tasks.batches import Example, Pair
from tasks.runs.directory import RunDirectory
from tasks.scoring import TextScorer
from tasks.settings import TrainingSettings
from tasks.trainer import Trainer

CONFIG = Config(
    vocabulary=couplets.END + 1,
    context=couplets.PROMPT_WORDS + couplets.MAX_ANSWER_WORDS,
    width=32,
    layers=2,
    heads=2,
    mlp_width=64,
    dropout=0.0,
)
TEACHER_BETA = 0.2  # the reference imitates the optimal policy for this β, from a flat prior
REFERENCE_STEPS = 1500
REFERENCE_BATCH = 64
# Cached results are keyed by a hash of these files, so an edit invalidates them.
SOURCES = ["studies/lab/*.py", "gpt2/model.py", "gpt2/config.py", "tasks/trainer.py"]
SOURCES += ["tasks/optimizer/*.py", "tasks/generation/ranking.py"]


class Laboratory:
    def __init__(self, out: Path) -> None:
        self.rewards = couplets.score_all(couplets.reward)  # (P, A)
        if not self.rewards.isfinite().all():
            raise InputError("studies/lab/couplets.py: the reward must be a finite number")
        self.directory = RunDirectory(out / f"lab-{compute_fingerprint(self.rewards)}")
        try:
            self.directory.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--out {out}: {error.strerror}") from error

    @cached_property
    def reference_model(self) -> GPT2:
        model = GPT2(CONFIG)

        def train_weights() -> Tensor:
            print("Training the reference model. Later commands reuse it.")
            trained = train_reference(self.rewards)
            return torch.nn.utils.parameters_to_vector(trained.parameters()).detach()

        with FileLock(self.directory.path / "reference.lock"):  # two commands may start at once
            saved = self.directory.load_or_compute_tensor("reference", train_weights)
        torch.nn.utils.vector_to_parameters(saved, model.parameters())
        return model

    @cached_property
    def reference(self) -> Tensor:
        """(P, A): the reference model's policy, on all prompts."""
        return compute_policy(self.reference_model, range(len(PROMPTS)))

    def create_policy_scorer(self) -> TextScorer:
        """A copy of the reference model, ready to be trained."""
        return create_scorer(deepcopy(self.reference_model))


def create_scorer(model: GPT2) -> TextScorer:
    # At this size, a GPU, bf16 and packing would all cost more than they save.
    runtime = Runtime(torch.device("cpu"), plain=False)
    return TextScorer(model, runtime, TrainingSettings.token_budget)


def sample_answer_indices(policy: Tensor, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` answers' indices from one prompt's (A,) log-probabilities."""
    return rng.choice(len(ANSWERS), count, p=policy.softmax(dim=-1).numpy())


def train_reference(rewards: Tensor) -> GPT2:
    """Cross-entropy on a teacher's answers to the training prompts."""
    any_length = -LENGTHS * np.log(len(couplets.WORDS))  # every length is equally likely
    teacher = compute_optimal_policy(
        any_length.where(LENGTHS > 0, -torch.inf), rewards, TEACHER_BETA
    )
    rng = np.random.default_rng(0)
    count = REFERENCE_STEPS * REFERENCE_BATCH // len(TRAINING)
    examples = [
        Example(encode(PROMPTS[prompt]), [encode_answer(ANSWERS[index])], [Pair(gold=0)])
        for prompt in TRAINING
        for index in sample_answer_indices(teacher[prompt], count, rng)
    ]
    torch.manual_seed(0)
    model = GPT2(CONFIG)
    Trainer(create_scorer(model), TrainingSettings(lr=4e-3, batch_size=REFERENCE_BATCH)).fit(
        [examples]
    )
    return model


def compute_fingerprint(rewards: Tensor) -> str:
    root = Path(__file__).parents[2]
    paths = [path for pattern in SOURCES for path in sorted(root.glob(pattern))]
    code = "".join(ast.unparse(ast.parse(path.read_bytes())) for path in paths)  # no comments
    return hashlib.sha256(rewards.numpy().tobytes() + code.encode()).hexdigest()[:8]
