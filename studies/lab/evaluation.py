"""The metrics of a checkpoint, computed exactly from the table of the whole policy."""

import torch
from torch import Tensor

from studies.lab.couplets import ANSWER_INDICES, CORRECT_ABOVE, HELD_OUT, LENGTHS, PROMPT_INDICES
from studies.lab.laboratory import Laboratory
from studies.lab.pairs import DataConfig, build_examples, make_pairs
from studies.lab.policies import compute_expectation, compute_kl
from tasks.batches import PairTable
from tasks.losses import LOSSES, PAIR
from tasks.metrics import compute_rewards
from tasks.options import Options

HELD_OUT_GROUPS = 384
TOP_ANSWER_COUNT = 10

Metrics = dict[str, float]
Curve = list[Metrics]  # before training, and at each checkpoint


class PolicyEvaluator:
    """Evaluates on the held-out prompts and new pairs for them, or on as many training prompts."""

    def __init__(
        self, lab: Laboratory, options: Options, data: DataConfig, on_training_pairs: bool = False
    ) -> None:
        self.options = options
        self.on_training_pairs = on_training_pairs
        if on_training_pairs:
            groups = make_pairs(lab, data, options.seed, False)
            prompts = list(dict.fromkeys(group[0].prompt for group in groups))[: len(HELD_OUT)]
            groups = [group for group in groups if group[0].prompt in prompts]
            self.prompts = [PROMPT_INDICES[prompt] for prompt in prompts]
        else:  # always with all ties, so that runs with fewer are evaluated on the same pairs
            held_out = DataConfig(HELD_OUT_GROUPS, data.ties, judge=data.judge)
            groups = make_pairs(lab, held_out, options.seed, True)
            self.prompts = HELD_OUT
        self.reference = lab.reference[self.prompts]
        self.rewards = lab.rewards[self.prompts]

        # Where each pair's answers lie in a policy's table. Each is (pairs,).
        rows = {prompt: row for row, prompt in enumerate(self.prompts)}
        pairs = [pair for group in groups for pair in group]
        self.rows = torch.tensor([rows[PROMPT_INDICES[pair.prompt]] for pair in pairs])
        self.chosen = torch.tensor([ANSWER_INDICES[pair.chosen] for pair in pairs])
        rejected = torch.tensor([ANSWER_INDICES[pair.rejected] for pair in pairs])
        self.answers = torch.stack([self.chosen, rejected])  # (2, pairs)
        self.table = PairTable.of(build_examples(lab, groups, PAIR))

    def evaluate(self, policy: Tensor) -> Metrics:
        is_correct = (self.rewards > CORRECT_ABOVE).double()  # (P, A)
        reference_accuracy = (self.reference.exp() * is_correct).sum(dim=-1)  # (P,)
        # The third of the prompts that the reference answers best.
        easy = reference_accuracy.argsort(descending=True)[: len(self.prompts) // 3]
        values = {
            "reward": compute_expectation(policy, self.rewards),
            "kl": compute_kl(policy, self.reference),
            "length": compute_expectation(policy, LENGTHS),
            "correct_on_easy": compute_expectation(policy[easy], is_correct[easy]),
        }
        shifts = self.compute_probability_shifts(policy) if self.on_training_pairs else {}
        return values | self.compute_margin_metrics(policy) | shifts

    def compute_margin_metrics(self, policy: Tensor) -> Metrics:
        """Margins are those of the loss's own reward."""
        logps = policy[self.rows, self.answers]  # (2, pairs)
        pairs = self.table._replace(logps=logps)
        tie = self.table.tie
        loss = LOSSES[self.options.loss]
        chosen, rejected = compute_rewards(pairs, loss, self.options.get_hyperparameters())
        margin = chosen - rejected
        values = {
            "chosen_logp": logps[0, ~tie].mean(),
            "rejected_logp": logps[1, ~tie].mean(),
            "reward_accuracy": (margin[~tie] > 0).double().mean(),
            "clear_margin": margin[~tie].abs().mean(),
            "tied_margin": margin[tie].abs().mean(),
            "relative_tied_margin": margin[tie].abs().mean() / margin[~tie].abs().mean(),
            "margin_spread": margin[~tie].std(),
        }
        return {name: value.item() for name, value in values.items()}

    def compute_probability_shifts(self, policy: Tensor) -> Metrics:
        """Return which answers gain probability, over the clear pairs whose chosen answer fell.

        For each kind of answer: its share of all gains in probability, and its share of the
        reference's probability. The two are equal if all other answers grow in proportion.
        """
        before = self.reference.exp()  # (P, A)
        change = policy.exp() - before
        fell = (change[self.rows, self.chosen] < 0) & ~self.table.tie
        rows = self.rows[fell]
        chosen = self.chosen[fell, None]
        in_pairs = torch.zeros_like(before, dtype=torch.bool)
        in_pairs[self.rows[~self.table.tie], self.answers[:, ~self.table.tie]] = True
        kinds = {  # each is (pairs that fell, A)
            "better": self.rewards[rows] > self.rewards[rows].gather(1, chosen),
            "worse": self.rewards[rows] < self.rewards[rows].gather(1, chosen),
            "unseen": ~in_pairs[rows],
            "likeliest": (before >= before.topk(TOP_ANSWER_COUNT).values[:, -1:])[rows],
        }
        values = {"chosen_fell": fell.sum() / (~self.table.tie).sum()}
        for name, amounts in (("gains", change[rows].clamp(min=0)), ("reference", before[rows])):
            values |= {
                f"{name}_{k}": amounts[kind].sum() / amounts.sum() for k, kind in kinds.items()
            }
        return {name: value.item() for name, value in values.items()}
