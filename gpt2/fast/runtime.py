"""Where the model runs and in which precision. All acceleration is applied from here.

Acceleration may choose the model's inputs, swap a stock module for an equivalent one, or wrap a
whole function. It never changes the model's code or the shapes that this code receives.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from gpt2.bin_packing import round_up
from gpt2.fast import cpu_kernels, distributed
from gpt2.fast.compilation import with_compiled_blocks
from gpt2.fast.devices import choose_device, choose_precision
from gpt2.fast.graphs import GraphedCallable, MutatedState, move_to_device
from gpt2.fast.prepared_weights import PreparedWeights, get_max_prepacked_rows
from gpt2.model import GPT2
from gpt2.packing import ROW_WIDTH, Ids, Packed, pack, pad_rows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_ROW_WIDTH = 192  # attention is a smaller share of a CPU's time than of a GPU's
CPU_CACHE_TOKENS = 512  # without gradients, micro-batches this small stay in a CPU's cache
GPU_INFERENCE_FACTOR = 4  # without gradients, a micro-batch is this many token budgets

# While one thread captures a CUDA graph, no other may use the GPU.
_CAPTURE_LOCK = threading.RLock()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str = "fp32"  # of the matrix products; the weights always stay fp32
    reason: str = "no acceleration"  # for that precision
    plain: bool = True
    graphs: bool = False
    compiled: bool = False
    packs: bool = False

    @classmethod
    def choose(
        cls,
        device: str = "auto",
        precision: str = "auto",
        plain: bool = False,
        graphs: bool = False,
        compiled: bool = False,
    ) -> Self:
        """Return the runtime for these options. `graphs` takes effect only on one CUDA GPU."""
        chosen_device = choose_device(device)
        is_cuda = chosen_device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(chosen_device)
        distributed.init_process_group(chosen_device)
        if plain and precision == "auto":
            return cls(chosen_device)
        reason = "as asked"
        if precision == "auto":
            precision, reason = choose_precision(chosen_device)
        graphs = graphs and is_cuda and not plain and distributed.WORLD_SIZE == 1
        return cls(chosen_device, precision, reason, plain, graphs, compiled, packs=not plain)

    def __str__(self) -> str:
        parts = [f"{self.hardware} in {self.precision} ({self.reason})"]
        if self.compiled:
            parts.append("compiled")
        if self.graphs:
            parts.append("with CUDA graphs")
        if distributed.WORLD_SIZE > 1:
            parts.append(f"in {distributed.WORLD_SIZE} processes")
        return ", ".join(parts)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def hardware(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        if self.device.type == "cpu":
            return f"cpu (threads: {torch.get_num_threads()})"
        return "mps"

    @property
    def is_accelerated_cpu(self) -> bool:
        return self.device.type == "cpu" and not (self.plain or self.graphs)

    def place(self, model: nn.Module) -> None:
        """Move `model` to the device, and on a CPU swap in faster GELU and dropout modules."""
        model.to(self.device)
        if self.is_accelerated_cpu and not self.compiled:
            cpu_kernels.swap_modules(model)

    def move_to_device[Tensors](self, tensors: Tensors) -> Tensors:
        return move_to_device(tensors, self.device)

    # Batches.

    @property
    def buckets_shapes(self) -> bool:
        """CUDA graphs, which training uses, and Apple's MPS keep prepared work for each shape."""
        if self.device.type == "mps":
            return not self.plain
        return self.graphs and torch.is_grad_enabled()

    def pad_to_bucket(self, size: int, multiple: int) -> int:
        """Return the length to which a tensor of `size` elements is padded."""
        if not self.buckets_shapes:
            return size
        return round_up(size, multiple)

    def pack(
        self,
        prompts: Sequence[Ids],
        answers: Sequence[Sequence[Ids]] | None = None,
        forks: Sequence[Sequence[int]] | None = None,
    ) -> Packed:
        """Call `gpt2.packing.pack` with the layout that suits the device."""
        rounded = not (self.plain or self.is_accelerated_cpu)
        row_width = ROW_WIDTH if rounded else CPU_ROW_WIDTH
        packed = pack(prompts, answers, rounded, forks, self.packs, row_width)
        if self.buckets_shapes:
            return pad_rows(packed, round_up(len(packed.ids), 1))
        return packed

    def get_inference_budget(self, token_budget: int) -> int:
        """Return the tokens in a micro-batch without gradients."""
        if self.plain:
            return token_budget
        if not self.is_accelerated_cpu:
            return token_budget * GPU_INFERENCE_FACTOR
        # In fp32 the products take so long that sharing more prefixes gains more than the cache.
        if self.precision == "fp32":
            return token_budget
        return min(token_budget, CPU_CACHE_TOKENS)

    # Passes through the model.

    def compute_hidden_states(self, model: GPT2, packed: Packed) -> Tensor:
        """Return the fp32 hidden states (len(packed.read), W) of the tokens that are read."""
        if self.compiled:
            model = with_compiled_blocks(model)
        with self.autocast():
            return model(packed.ids, packed.positions, packed.mask(), read=packed.read).float()

    def autocast(self) -> torch.autocast:
        # A graph would go on reading a cached cast after autocast had freed it.
        return torch.autocast(
            self.device.type, self.dtype, self.precision != "fp32", cache_enabled=not self.graphs
        )

    @contextmanager
    def inference(self, model: GPT2) -> Iterator[None]:
        """Turn gradients off and cast each weight once. No weight may change inside."""
        with torch.no_grad(), ExitStack() as contexts:
            if self.graphs:
                contexts.enter_context(_CAPTURE_LOCK)
            if not self.plain:
                max_rows = get_max_prepacked_rows(self.precision) if self.is_accelerated_cpu else 0
                head = model.token_embedding.weight
                contexts.enter_context(PreparedWeights(head, self.dtype, max_rows))
            yield

    @contextmanager
    def decoding(self, model: GPT2) -> Iterator[None]:
        """Inference with a KV cache. A CPU attends in fp32, since bf16 would copy the cache."""
        autocast = nullcontext() if self.is_accelerated_cpu else self.autocast()
        with self.inference(model), autocast:
            yield

    def wrap_in_graph(
        self, function: Callable[..., Any], state: MutatedState, pool: Any = None
    ) -> Callable[..., Any]:
        """Return `function`, replayed as a CUDA graph if graphs are on. It mutates `state`."""
        if not self.graphs:
            return function
        return GraphedCallable(function, self.device, state, self.compiled, pool)

    def create_gradient_scaler(self) -> torch.amp.GradScaler:
        """Small gradients underflow in fp16 unless the loss is scaled up; otherwise a no-op."""
        return torch.amp.GradScaler(self.device.type, 2.0**10, enabled=self.precision == "fp16")
