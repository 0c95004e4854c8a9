"""Inference with weights that are cast, and on a CPU laid out, once instead of at every call."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def get_max_prepacked_rows(precision: str) -> float:
    """Return the most rows of input for which this CPU gains by oneDNN's layout of the weights.

    Without AVX-512, the usual product is faster once each thread has enough rows to repay its
    own rearranging. The operators are private, so a later torch may lack them.
    """
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    if precision == "fp16" or not all(hasattr(torch.ops.mkldnn, name) for name in operators):
        return 0
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return math.inf
    if capability == "AVX2" and precision == "fp32":
        return 128 * torch.get_num_threads()
    return 0


def pad_vocabulary_size(size: int) -> int:
    """Return the next multiple of 64, since 50,257 would rule out fast kernels."""
    return math.ceil(size / 64) * 64


def centre_head(head: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return `head` (vocabulary, W) less its mean row, in `dtype`, and that row (W,).

    GPT-2's logits lie near -100 because all rows share one large component. Without it they are
    small enough for low precision. Rows of zeros follow, up to the padded vocabulary size.
    """
    head = head.detach()
    mean_row = head[::16].mean(dim=0)  # any row near the mean serves
    centred = head.new_empty(pad_vocabulary_size(len(head)), head.size(1), dtype=dtype)
    torch.sub(head, mean_row, out=centred[: len(head)])
    centred[len(head) :].zero_()
    return centred, mean_row


class PreparedWeights(torch.overrides.TorchFunctionMode):
    """In this context and thread, `linear` reuses each weight's cast, so no weight may change.

    Args:
        head: The token embedding. It is centred for the cast, and its mean row is added back in
            fp32. No gradient reaches it, so this is for inference.
        dtype: The precision of the products.
        max_prepacked_rows: A weight that is used again, on at most this many rows, is also laid
            out for oneDNN, which otherwise rearranges the whole matrix at every call.
    """

    def __init__(self, head: Tensor, dtype: torch.dtype, max_prepacked_rows: float = 0) -> None:
        super().__init__()
        self.head = head
        self.dtype = dtype
        self.max_prepacked_rows = max_prepacked_rows
        self.prepared: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and not kwargs and type(args[1]) is nn.Parameter:
            return self.linear(*args)
        return function(*args, **(kwargs or {}))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_centred = weight is self.head and self.dtype != torch.float32
        has_few_rows = x.numel() <= self.max_prepacked_rows * x.size(-1)
        if weight not in self.prepared:
            if is_centred:
                cast, self.mean_row = centre_head(weight, self.dtype)
            else:
                cast = weight.to(self.dtype)
            self.prepared[weight] = cast, None if bias is None else bias.to(self.dtype)
        elif has_few_rows and not self.prepared[weight][0].is_mkldnn:
            cast, bias = self.prepared[weight]
            self.prepared[weight] = torch.ops.mkldnn._reorder_linear_weight(cast, 16), bias

        cast, bias = self.prepared[weight]
        if not cast.is_mkldnn:
            y = nn.functional.linear(x.to(self.dtype), cast, bias)
        elif has_few_rows:
            y = torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), cast, bias, "none", [], "")
        else:  # only in fp32, where the weight needs no cast
            y = nn.functional.linear(x, weight, bias)
        if is_centred:
            return y[..., : len(weight)] + (x @ self.mean_row)[..., None]  # in fp32
        return y if torch.is_autocast_enabled(x.device.type) else y.to(x.dtype)
