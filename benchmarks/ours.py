"""This project's side, through the trainer, scorers and sampler that its commands use."""

from typing import Any

import torch

from benchmarks.job import BETA, LEARNING_RATE, TEMPERATURE, TOP_P, Job, Pass
from gpt2 import GPT2, Runtime, Sampling, generate
from tasks.batches import Example, Pair, draw_batches
from tasks.options import Options
from tasks.runs.trainers import trainer_for
from tasks.scoring import ClassScorer, Scorer, TextScorer


class EndlessVocabulary:
    """A tokenizer stub that never ends a text, so that both sides write as many tokens."""

    end_of_text = -1

    def __len__(self) -> int:
        return 50257


def prepare_pass(job: Job) -> Pass:
    runtime = Runtime.choose(
        job.device, job.precision, graphs=Options.cuda_graphs, compiled=job.compiled
    )
    model = GPT2.from_pretrained(job.model, job.dropout)
    runtime.place(model)
    if job.kind == "sample":
        vocabulary: Any = EndlessVocabulary()
        settings = job.new_tokens, Sampling(TEMPERATURE, top_p=TOP_P), 0, runtime
        prompts = [[prompt for prompt, *_ in batch] for batch in job.batches]
        return lambda: [generate(model, vocabulary, batch, *settings) for batch in prompts]

    items, size = [item for batch in job.batches for item in batch], len(job.batches[0])
    budget = job.token_budget or Options.token_budget
    scorer: Scorer
    if job.class_count:
        head = 0.02 * torch.randn(job.class_count, model.config.width)
        scorer = ClassScorer(model, runtime, budget, head)
        classes = [(label,) for label in range(job.class_count)]
        examples = [
            Example(ids, classes, [Pair(true, true, int(not true))]) for ids, true, _ in items
        ]
    else:
        scorer = TextScorer(model, runtime, budget)
        examples = [Example(ids, answers, [Pair(0, 0, 1)]) for ids, _, answers in items]
    runtime.place(scorer)
    if job.kind == "predict":
        return lambda: scorer.score(examples)
    if job.kind == "dpo":
        for example, scores in zip(examples, scorer.score(examples), strict=True):
            example.reference = scores
    beta = BETA if job.kind == "dpo" else None
    options = Options(loss=job.kind, beta=beta, lm_weight=job.lm_weight, token_budget=budget)
    trainer = trainer_for(scorer, options)
    steps = draw_batches(examples, size, seed=0, epoch=0)
    return lambda: [trainer.step(batch, LEARNING_RATE) for batch in steps]
