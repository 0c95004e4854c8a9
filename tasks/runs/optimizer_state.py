"""An optimiser's `state_dict` as JSON and named tensors, which a safetensors file can hold."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tasks.errors import RunError

# These entries of a parameter group depend on the step or the device, which may change on resume.
UNRESTORED_GROUP_KEYS = ("lr", "fused", "foreach", "capturable")


def list_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return `optimizer` and those that it wraps, whose state its `state_dict` may leave out."""
    optimizers = [optimizer]
    for outer in optimizers:  # the list grows while it is read
        for attribute in vars(outer).values():
            if isinstance(attribute, dict):
                attribute = list(attribute.values())
            candidates = attribute if isinstance(attribute, list | tuple) else [attribute]
            for candidate in candidates:
                if isinstance(candidate, Optimizer) and candidate not in optimizers:
                    optimizers.append(candidate)
    return optimizers


def encode_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON data. Each tensor is added to `tensors`, and replaced by its key."""
    match value:
        case Tensor():
            # A wrapper's state_dict may repeat the tensors of the optimisers that it wraps.
            key = next((key for key, tensor in tensors.items() if tensor is value), None)
            key = key or f"optimizer/{len(tensors)}"
            tensors[key] = value
            return {"tensor": key}
        case dict():  # as a list of items, because JSON would turn integer keys into strings
            return {"dict": [[key, encode_state(item, tensors)] for key, item in value.items()]}
        case tuple():
            return {"tuple": [encode_state(item, tensors) for item in value]}
        case list():
            return [encode_state(item, tensors) for item in value]
        case None | bool() | int() | float() | str():
            return value
    raise RunError(
        f"cannot save the optimiser: its state_dict() holds a {type(value).__name__}. "
        "Use only tensors, numbers, strings, lists, tuples and dicts."
    )


def decode_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Invert `encode_state`."""
    match value:
        case {"tensor": key}:
            return tensors[key]
        case {"dict": items}:
            return {key: decode_state(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(decode_state(item, tensors) for item in items)
        case list():
            return [decode_state(item, tensors) for item in value]
    return value


@torch.no_grad()
def load_optimizer_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Call `load_state_dict`, and keep the group options that belong to the current device."""
    groups = optimizer.param_groups
    for saved_group, group in zip(state_dict.get("param_groups", []), groups, strict=False):
        for key, value in group.items():
            if key in UNRESTORED_GROUP_KEYS or key not in saved_group:
                saved_group[key] = value
    optimizer.load_state_dict(state_dict)
    # load_state_dict creates new groups, but a wrapper may share the existing ones.
    for group, loaded_group in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded_group)
    optimizer.param_groups = groups
