"""CUDA graphs imitated on the CPU, with the properties that make them easy to get wrong.

Recording changes no tensor. A replay repeats the recorded operators on the recorded tensors,
runs none of the caller's Python, and overwrites the results of the replay before it.
"""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt2.fast.compilation import compile_function

SYNCHRONIZING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.generators = [], [], [torch.default_generator]

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in SYNCHRONIZING:
            raise RuntimeError("operation not permitted when stream is capturing")
        generator = (kwargs or {}).get("generator")
        if generator and len(self.generators) == 1:
            raise RuntimeError("Attempt to increase offset for a generator not in capture mode")
        if operator.namespace != "aten":
            return operator(*args, **(kwargs or {}))
        for argument, given in zip_longest(operator._schema.arguments, args):
            given = (kwargs or {}).get(argument.name, given)
            if argument.alias_info and argument.alias_info.is_write:
                self.before += [(item.data, item.clone()) for item in tree_leaves(given)]
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.calls:
                fresh = tree_leaves(operator(*args, **kwargs))
                for old, new in zip(tree_leaves(result), fresh, strict=True):
                    if old is not new:
                        old.data.copy_(new)


@contextmanager
def capture_graph(graph, pool, stream):
    generator_states = [generator.get_state() for generator in graph.generators]
    try:
        with graph:
            yield
    finally:
        for generator, state in zip(graph.generators, generator_states, strict=True):
            generator.set_state(state)
        for tensor, value in reversed(graph.before):
            tensor.copy_(value)


class WarnOnSync(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in SYNCHRONIZING:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return operator(*args, **(kwargs or {}))


def install(monkeypatch):
    watch = WarnOnSync()
    stubs = {
        "CUDAGraph": Graph,
        "graph": capture_graph,
        "graph_pool_handle": Mock(),
        "Stream": Mock(),
        "current_stream": Mock(),
        "stream": nullcontext,
        "set_sync_debug_mode": lambda mode: (
            watch.__enter__() if mode == "warn" else watch.__exit__(None, None, None)
        ),
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    monkeypatch.setattr("gpt2.fast.graphs.MUST_REGISTER_GENERATORS", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "no oneDNN layouts")


def record_compiled_graphs(monkeypatch):
    """Trace as `torch.compile` does, without a C compiler. Yields the list of traced graphs."""
    graphs = []

    def compile_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_graph))
    torch.compiler.reset()
    compile_function.cache_clear()
    yield graphs
    compile_function.cache_clear()
