"""LoRA: freeze each matrix W and learn a low-rank change to it, W + B·A.

Only the thin matrices A and B need gradients and optimiser state, which are most of the
memory that fine-tuning takes. See "LoRA: Low-Rank Adaptation of Large Language Models".
"""

import copy
import math

import torch
from torch import Tensor, nn

from gpt2.config import ModelError
from gpt2.model import GPT2
from gpt2.pretrained import STOCK_WEIGHT

MERGE_TOLERANCE = 1e-4  # relative to the norm of a layer's output


class LoRALinear(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight = linear.weight  # (out, in)
        self.bias = linear.bias  # (out,)
        outputs, inputs = self.weight.shape
        self.a = nn.Parameter(torch.randn(rank, inputs) / math.sqrt(inputs))
        self.b = nn.Parameter(torch.zeros(outputs, rank))  # so training starts from W itself

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias) + x @ self.a.T @ self.b.T

    def compute_merged_weight(self) -> Tensor:
        """Return the (out, in) matrix with which a plain linear layer equals `forward`."""
        return self.weight + self.b @ self.a


def add_lora(model: GPT2, rank: int) -> None:
    """Freeze GPT-2's weights, and give each matrix in its blocks a change of this rank to learn."""
    freeze_stock_weights(model)
    for parent in list(model.blocks.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and not child.weight.requires_grad:
                layer = LoRALinear(child, rank)
                verify_merge(layer)
                setattr(parent, name, layer)


def freeze_stock_weights(model: GPT2) -> None:
    """Freeze the weights that every GPT-2 has. Those that an edit added stay trainable."""
    for name, weight in model.named_parameters():
        if STOCK_WEIGHT.fullmatch(name):
            weight.requires_grad_(False)


@torch.no_grad()
def verify_merge(layer: LoRALinear) -> None:
    """Raise ModelError unless the weight that would be saved computes what `forward` does."""
    # B starts at zero, which hides any difference, so a copy gets random trainable parameters.
    layer = copy.deepcopy(layer).cpu().eval()
    generator = torch.Generator().manual_seed(0)  # leaves the run's random state unchanged
    for parameter in layer.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape, generator=generator))
    x = torch.randn(1, 4, layer.weight.size(1), generator=generator)  # (B, T, in)

    expected = layer(x)
    actual = nn.functional.linear(x, layer.compute_merged_weight(), layer.bias)
    error = ((actual - expected).norm() / expected.norm()).item()
    if not error < MERGE_TOLERANCE:
        raise ModelError(
            "LoRALinear.forward and LoRALinear.compute_merged_weight in gpt2/lora.py disagree "
            f"(relative error {error:.2g}, expected less than {MERGE_TOLERANCE}), so the saved "
            "model would differ from the trained one. Change compute_merged_weight to return the "
            "matrix that forward applies."
        )


@torch.no_grad()
def merge_lora_weights(model: GPT2) -> dict[str, Tensor]:
    """Return a state dict in which each LoRALinear is a plain linear layer. `model` is kept."""
    weights = dict(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, LoRALinear):
            for key in module.state_dict():
                if key != "bias":
                    del weights[f"{name}.{key}"]
            weights[f"{name}.weight"] = module.compute_merged_weight().cpu()
    return weights
