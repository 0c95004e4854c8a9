"""The vocabulary head and its cross-entropy as one operation.

torch would take the loss through several fp32 copies of the logits. Here the logits exist for one
chunk of tokens at a time, and the backward pass keeps only their gradient, in the precision of
the matrix products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpt2.bin_packing import round_up
from gpt2.fast.compilation import compile_function
from gpt2.fast.prepared_weights import centre_head, pad_vocabulary_size
from gpt2.fast.runtime import Runtime
from gpt2.model import GPT2

CHUNK_TOKENS = 1024  # whose logits exist at once


def can_fuse_head(model: GPT2) -> bool:
    """Return whether `model.logits` is the product with the token embedding and nothing else.

    An added weight may start at a value that changes nothing, so gradients are compared too.
    """
    embedding = model.token_embedding.weight
    scales = torch.tensor([[0.1], [10.0], [1000.0]], device=model.device)
    hidden = scales * torch.arange(model.config.width, device=model.device).sin()  # (3, W)
    was_training = model.training
    devices = [model.device] if model.device.type == "cuda" else []
    with torch.enable_grad(), torch.random.fork_rng(devices):
        actual = model.train().logits(hidden.clone())
        model.train(was_training)
        expected = nn.functional.linear(hidden, embedding)
    if not actual.equal(expected) or actual.requires_grad != expected.requires_grad:
        return False
    others = [w for w in model.parameters() if w.requires_grad and w is not embedding]
    if not (others and actual.requires_grad):
        return True
    gradients = torch.autograd.grad(actual, others, torch.ones_like(actual), allow_unused=True)
    return all(gradient is None for gradient in gradients)


def compute_target_logps(model: GPT2, hidden: Tensor, targets: Tensor, runtime: Runtime) -> Tensor:
    """Return log softmax(logits) at each target (tokens,), for `hidden` (tokens, W).

    A negative target gives 0 and no gradient.
    """
    normalize = compile_function(normalize_logits) if runtime.compiled else normalize_logits
    weight = model.token_embedding.weight
    needs_gradient = torch.is_grad_enabled()
    return _TargetLogps.apply(hidden, weight, targets, runtime.dtype, normalize, needs_gradient)


def normalize_logits(logits: Tensor, targets: Tensor, probabilities: Tensor) -> Tensor:
    """Write softmax(logits) into `probabilities`, and return the log of it at `targets`.

    `logits` and `probabilities` are (tokens, vocabulary); `targets` and the result are (tokens, 1).
    """
    if torch.compiler.is_compiling():  # the compiler has no `out=` form, and needs none
        probabilities.copy_(logits.softmax(dim=-1))
    else:
        torch.softmax(logits, dim=-1, out=probabilities)
    # Measured from the likeliest token, whose probability cannot underflow.
    largest, likeliest = logits.max(dim=-1, keepdim=True)
    gaps = logits.gather(1, targets).float() - largest
    return gaps + probabilities.gather(1, likeliest).float().log()


class _TargetLogps(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        normalize: Callable[[Tensor, Tensor, Tensor], Tensor],
        needs_gradient: bool,
    ) -> Tensor:
        # The softmax is the same for a centred head, which ends in rows of padding.
        head = weight if dtype == torch.float32 else centre_head(weight, dtype)[0]
        x = hidden.to(dtype)
        columns = targets.clamp(min=0)[:, None]  # (tokens, 1)
        # Buffers of a few sizes reuse each other's memory, and those of many would fragment it.
        # Products write rows of an odd length slowly, so the rows are padded in fp32 too.
        token_count = round_up(len(x), 64)
        width = pad_vocabulary_size(len(head))
        logits_buffer = x.new_empty(min(CHUNK_TOKENS, token_count), width)
        probabilities = x.new_empty(token_count if needs_gradient else len(logits_buffer), width)
        chunk_logps = []
        for start in range(0, len(x), CHUNK_TOKENS):
            chunk = slice(start, min(start + CHUNK_TOKENS, len(x)))
            logits = logits_buffer[: chunk.stop - start]
            torch.mm(x[chunk], head.T, out=logits[:, : len(head)])
            logits[:, len(weight) :].fill_(-torch.inf)
            output = probabilities[chunk] if needs_gradient else probabilities[: len(logits)]
            chunk_logps.append(normalize(logits, columns[chunk], output))
        logps = torch.cat(chunk_logps)  # (tokens, 1)
        is_scored = targets >= 0
        if needs_gradient:
            # The gradient of -log p by the logits: the probabilities, less 1 at the target.
            errors = probabilities[: len(x)].scatter_(1, columns, logps.expm1().to(dtype))
            context.save_for_backward(x, head, errors[:, : len(head)], is_scored)
            context.vocabulary_size = len(weight)
        return logps[:, 0] * is_scored

    @staticmethod
    def backward(context: Any, logps_gradient: Tensor) -> Any:
        x, head, errors, is_scored = context.saved_tensors
        scale = (-logps_gradient * is_scored)[:, None]  # (tokens, 1)
        weight_gradient = None
        if context.needs_input_grad[1]:
            head_gradient = errors.T @ (scale * x).to(x.dtype)
            weight_gradient = head_gradient[: context.vocabulary_size].float()
        return scale * (errors @ head), weight_gradient, None, None, None, None
