"""transformers and TRL, tuned: a bare loop, fused AdamW, SDPA, and no casts in inference."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.job import BETA, LEARNING_RATE, TEMPERATURE, TOP_P, Batch, Job, Pass

PAD = 50256
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPILED_STEP = 32  # compiled models get lengths rounded to this, so that few shapes are compiled


def load_model(job: Job, kind: Any, **settings: Any) -> Any:
    dtype = torch.float32 if job.trains else DTYPES[job.precision]
    settings |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], job.dropout)
    return kind.from_pretrained(job.model, dtype=dtype, pad_token_id=PAD, **settings).to(job.device)


def pad_batch(batch: Batch, job: Job, left: bool = False) -> Tensor:
    width = max(len(prompt) for prompt, *_ in batch)
    if job.compiled:
        width += -width % (COMPILED_STEP if width <= 128 else 2 * COMPILED_STEP)
    gaps = [([PAD] * (width - len(prompt)), prompt) for prompt, *_ in batch]
    ids = torch.tensor([gap + prompt if left else prompt + gap for gap, prompt in gaps])
    return ids.to(job.device, non_blocking=job.device.startswith("cuda"))


def prepare_training(job: Job, model: Any, compute_loss: Callable[[int], Tensor]) -> Pass:
    device = torch.device(job.device).type
    optimizer = torch.optim.AdamW(model.train().parameters(), LEARNING_RATE, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=job.precision == "fp16")

    def step(index: int) -> Tensor:
        with torch.autocast(device, DTYPES[job.precision], job.precision != "fp32"):
            loss = compute_loss(index)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return lambda: list(map(step, range(len(job.batches))))


def prepare_classification(job: Job) -> Pass:
    model = load_model(job, transformers.GPT2ForSequenceClassification, num_labels=job.class_count)
    if job.compiled:
        model.compile(mode="reduce-overhead", dynamic=False)

    def run_model(index: int) -> Any:
        # Padding on the right needs no mask, which lets SDPA take its causal fast path.
        batch = job.batches[index]
        labels = (
            torch.tensor([label for _, label, _ in batch]).to(job.device)
            if model.training
            else None
        )
        ids = pad_batch(batch, job)
        result = model(ids, labels=labels, use_cache=False, output_hidden_states=job.lm_weight > 0)
        if job.lm_weight:
            result.loss = result.loss + job.lm_weight * compute_prompt_nll(
                result.hidden_states[-1], ids
            )
        return result

    def compute_prompt_nll(hidden: Tensor, ids: Tensor) -> Tensor:
        logits = hidden[:, :-1].flatten(0, 1) @ model.transformer.wte.weight.T
        return torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), ignore_index=PAD)

    if job.compiled:
        compute_prompt_nll = torch.compile(
            compute_prompt_nll, mode="reduce-overhead", dynamic=False
        )
    if job.kind == "ce":
        return prepare_training(job, model, lambda index: run_model(index).loss)
    indices = range(len(job.batches))
    return torch.inference_mode()(lambda: [run_model(n).logits.clone() for n in indices])


def prepare_dpo(job: Job) -> Pass:
    import datasets  # slow to load, and only this job should pay for them
    import trl

    class OnTokenIds(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    model, size = load_model(job, transformers.GPT2LMHeadModel), len(job.batches[0])
    rows = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for batch in job.batches
        for prompt, _, (chosen, rejected) in batch
    ]
    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.DPOConfig(
            scratch,
            beta=BETA,
            per_device_train_batch_size=size,
            precompute_ref_log_probs=True,
            gradient_checkpointing=False,
            pad_to_multiple_of=COMPILED_STEP if job.compiled else None,
            bf16=job.precision == "bf16",
            fp16=job.precision == "fp16",
            use_cpu=job.device == "cpu",
            report_to="none",
        )
        tokenizer: Any = transformers.GPT2Tokenizer
        trainer = OnTokenIds(
            model,
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer({"<|endoftext|>": PAD}, [], pad_token="<|endoftext|>"),
        )
        scored: Any = trainer.train_dataset
        rows = scored.to_list()
    if job.compiled:
        model.transformer.compile(mode="reduce-overhead", dynamic=False)

    def compute_loss(index: int) -> Any:
        batch = trainer.data_collator(rows[index * size : (index + 1) * size])
        return trainer.compute_loss(model, {k: v.to(job.device) for k, v in batch.items()})

    return prepare_training(job, model, compute_loss)


def prepare_sampling(job: Job) -> Pass:
    model = load_model(job, transformers.GPT2LMHeadModel)
    settings: dict[str, Any] = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P}
    settings |= {"top_k": 0, "max_new_tokens": job.new_tokens, "eos_token_id": None}
    # With a static cache, `generate` compiles its decoding step by itself.
    cache = "static" if job.compiled else None

    def generate_batch(batch: Batch) -> Tensor:
        ids = pad_batch(batch, job, left=True)
        return model.generate(
            ids, attention_mask=ids != PAD, cache_implementation=cache, **settings
        )

    return lambda: list(map(generate_batch, job.batches))


def prepare_pass(job: Job) -> Pass:
    torch._dynamo.config.recompile_limit = 64
    return {
        "ce": prepare_classification,
        "predict": prepare_classification,
        "dpo": prepare_dpo,
        "sample": prepare_sampling,
    }[job.kind](job)
