"""Faster CPU versions of torch's GELU and dropout, as drop-in modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

# ½(1 + tanh u) = σ(2u), so GELU's tanh form is x·σ(SCALE·x·(1 + CUBIC·x²)).
SCALE = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715


def _compute_polynomial(x: Tensor, cubic: float) -> Tensor:
    """SCALE·x·(1 + cubic·x²). Passed as `value`, the constants are not rounded to bf16."""
    result = torch.addcmul(x.new_ones(()), x, x, value=cubic)
    return torch.addcmul(x.new_zeros(()), result, x, value=SCALE, out=result)


class _SigmoidGELU(torch.autograd.Function):
    """torch's CPU tanh takes several times as long as its sigmoid."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        gate = _compute_polynomial(x, CUBIC).sigmoid_()
        if not context.needs_input_grad[0]:
            return gate.mul_(x)
        context.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        x, gate = context.saved_tensors
        inner = _compute_polynomial(x, 3 * CUBIC)
        return torch.ops.aten.sigmoid_backward(inner, gate).add_(gate).mul_(gradient)


class SigmoidGELU(nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        # The cube would overflow fp16, and in decoding four small calls cost more than one.
        if x.dtype == torch.float16 or (x.numel() < 2**16 and not x.requires_grad):
            return super().forward(x)
        return _SigmoidGELU.apply(x)


class BulkDropout(nn.Dropout):
    """Cuts each 64-bit random number into four, where torch draws one for every element."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        noise = bits.view(torch.int16)[: x.numel()].view(x.shape)
        drop_count = min(round(self.p * 2**16), 2**16 - 1)  # of the 65,536 values of an int16
        keep = noise.to(torch.float32).ge_(drop_count - 2**15).mul_(2**16 / (2**16 - drop_count))
        return x * keep.to(x.dtype)


def swap_modules(model: nn.Module) -> None:
    """Replace torch's stock GELU and dropout in `model`. A student's own modules keep running."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.GELU and child.approximate == "tanh":
                setattr(parent, name, SigmoidGELU("tanh"))
            elif type(child) is nn.Dropout:
                setattr(parent, name, BulkDropout(child.p).train(child.training))
