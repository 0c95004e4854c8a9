"""CUDA graphs: capture a function's kernels once, then launch them all with a single call.

A step of GPT-2 small is about a thousand short kernels, and Python takes longer to launch
them than a GPU takes to run them. A graph replays them on the same memory, so it suits
functions whose tensors come in a few fixed shapes and whose values never steer the code.
"""

import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_GRAPHS = 96  # of one function; further shapes run eagerly
# Later versions find a generator by themselves, and warn if it is registered.
MUST_REGISTER_GENERATORS = torch.__version__ < "2.14"

type Shapes = tuple[torch.Size, ...]


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """Return a copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, dict):
        return {key: map_tensors(function, value) for key, value in nested.items()}
    if isinstance(nested, tuple | list):
        build = getattr(nested, "_make", type(nested))  # a NamedTuple has `_make`
        return build([map_tensors(function, value) for value in nested])
    return nested


def list_tensors(nested: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, nested)
    return tensors


def move_to_device[Tensors](tensors: Tensors, device: torch.device) -> Tensors:
    """Copy nested tensors to `device`. Only CUDA can do that safely without synchronising."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, tensors)


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # the memory that the graph reads
    outputs: Any  # the memory that it writes

    def replay(self, arguments: Any) -> Any:
        for graph_input, argument in zip(self.inputs, list_tensors(arguments), strict=True):
            graph_input.copy_(argument)
        self.graph.replay()
        return map_tensors(Tensor.clone, self.outputs)  # the next replay overwrites them


class MutatedState(NamedTuple):
    """What a function changes beside its result, so that a trial call can be undone."""

    get_tensors: Callable[[], list[Tensor]] = list
    generators: Sequence[torch.Generator] = ()  # beside torch's default ones


@cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class GraphedCallable:
    """`function`, run eagerly the first time, and then replayed with one graph for each shape.

    The first graph must give the eager function's results, or no graph is used.

    Args:
        function: Takes and returns nested tensors.
        device: The GPU.
        state: What `function` mutates.
        is_compiled: Compiled code may compile again for any shape, which a graph cannot capture,
            so each shape then runs eagerly once.
        pool: A memory pool to share with graphs that never run at the same time as these.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        state: MutatedState,
        is_compiled: bool = False,
        pool: Any = None,
    ) -> None:
        self.function = function
        self.device = device
        self.state = state
        self.is_compiled = is_compiled
        self.pool = pool or torch.cuda.graph_pool_handle()
        self.compiled_shapes: set[Shapes] = set()
        self.graphs: dict[Shapes, CapturedGraph] = {}
        self.is_warm = False
        self.is_eager = False

    def __call__(self, *arguments: Any) -> Any:
        arguments = move_to_device(arguments, self.device)
        shapes = tuple(tensor.shape for tensor in list_tensors(arguments))
        is_new = shapes not in self.graphs and len(self.graphs) < MAX_GRAPHS
        if is_new and not self.is_eager:
            if self.is_compiled and shapes not in self.compiled_shapes:
                self.compiled_shapes.add(shapes)
                with self.use_side_stream():  # not `warm_up`, since the compiler synchronises
                    return self.function(*arguments)
            if not self.is_warm:
                self.is_warm = True
                return self.warm_up(arguments)
            if self.graphs:
                self.capture_graph(shapes, arguments)
            else:
                self.capture_and_verify_graph(shapes, arguments)
        if self.is_eager or shapes not in self.graphs:
            return self.function(*arguments)
        return self.graphs[shapes].replay(arguments)

    def warm_up(self, arguments: Any) -> Any:
        """Make a real call, which creates lazy state and shows whether the function can replay."""
        output = io.StringIO()
        with (
            self.use_side_stream(),
            warnings.catch_warnings(record=True) as caught,
            redirect_stdout(output),
        ):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        print(output.getvalue(), end="")
        syncs = [warning for warning in caught if "synchronizing CUDA" in str(warning)]
        if output.getvalue():
            self.fall_back_to_eager("it prints")
        elif syncs:
            self.fall_back_to_eager(
                f"{syncs[0].filename}, line {syncs[0].lineno} waits for the GPU"
            )
        return result

    def capture_graph(self, shapes: Shapes, arguments: Any) -> None:
        """Capturing runs no kernel, so weights and gradients stay as they are."""
        graph = torch.cuda.CUDAGraph()
        inputs = map_tensors(Tensor.clone, arguments)
        if MUST_REGISTER_GENERATORS:
            for generator in self.state.generators:
                graph.register_generator_state(generator)
        stream = get_side_stream(self.device)
        try:
            with self.use_side_stream(), torch.cuda.graph(graph, self.pool, stream):
                outputs = self.function(*inputs)
        except RuntimeError as error:
            self.fall_back_to_eager(str(error).partition("\n")[0])
        else:
            self.graphs[shapes] = CapturedGraph(graph, list_tensors(inputs), outputs)

    def capture_and_verify_graph(self, shapes: Shapes, arguments: Any) -> None:
        """Run the function and then its graph from the same state, and compare their effects."""
        saved = [tensor.detach().to("cpu", copy=True) for tensor in self.state.get_tensors()]
        with self.use_side_stream():
            expected = self.run_and_undo(self.function, arguments, saved)
        self.capture_graph(shapes, arguments)  # this also frees the memory of the eager pass
        if self.is_eager:
            return
        actual = self.run_and_undo(self.graphs[shapes].replay, [arguments], saved)
        if not all(map(are_close, actual, expected)):
            self.fall_back_to_eager("its replay gives another result")

    def run_and_undo(
        self, function: Callable[..., Any], arguments: Any, saved: list[Tensor]
    ) -> list[Tensor]:
        """Return the results and how far each mutated tensor moved, and restore `saved`."""
        generator_states = [generator.get_state() for generator in self.state.generators]
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            results = list_tensors(function(*arguments))
        for generator, state in zip(self.state.generators, generator_states, strict=True):
            generator.set_state(state)
        for tensor, saved_tensor in zip(self.state.get_tensors(), saved, strict=True):
            original = saved_tensor.to(tensor.device)
            results.append((tensor.detach().float() - original.float()).norm())
            tensor.data.copy_(original)
        return [result.cpu() for result in results]

    @contextmanager
    def use_side_stream(self) -> Iterator[None]:
        """CUDA cannot capture its default stream."""
        main_stream = torch.cuda.current_stream(self.device)
        side_stream = get_side_stream(self.device)
        side_stream.wait_stream(main_stream)
        with torch.cuda.stream(side_stream):
            yield
        main_stream.wait_stream(side_stream)

    def fall_back_to_eager(self, cause: str) -> None:
        self.is_eager = True
        print(f"A CUDA graph cannot hold this step ({cause}), so it runs eagerly.", file=sys.stderr)


def are_close(actual: Tensor, expected: Tensor) -> bool:
    """A GPU adds in no fixed order, so in low precision even two eager passes differ a little."""
    if not actual.is_floating_point():
        return actual.equal(expected)
    return actual.allclose(expected, rtol=0.05, atol=1e-3, equal_nan=True)
