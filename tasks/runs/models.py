"""The model that a run starts from: pretrained weights, or random ones."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from gpt2 import GPT2, Config, pretrained
from gpt2.config import EDITED_TYPE
from tasks.runs.settings import RunSettings

# A hub name, a Hugging Face directory or a run's directory; or the Config of a random model.
type ModelSource = str | Path | Config


def load_starting_model(source: ModelSource, settings: RunSettings, dropout: float) -> GPT2:
    """Build the model on the CPU. Every call with the same arguments gives the same weights."""
    if isinstance(source, Config):
        return create_random_model(replace(source, dropout=dropout), settings.seed)
    # Training may start from an unedited model under any edit, as it may from a hub model.
    # Otherwise the saved weights are only valid under the code that they were saved with.
    saved_config = pretrained.read_config(pretrained.resolve_model_directory(source))
    check_outputs = saved_config.get("model_type") == EDITED_TYPE or settings.epochs == 0
    torch.manual_seed(settings.seed)  # for the weights that an edit added
    return GPT2.from_pretrained(source, dropout, check_outputs, **settings.get_model_settings())


def create_random_model(config: Config, seed: int) -> GPT2:
    """Build a model with GPT-2's initialisation. Weights that an edit added keep their own."""
    torch.manual_seed(seed)
    model = GPT2(config)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and pretrained.STOCK_WEIGHT.fullmatch(f"{name}.weight"):
            # Each block adds to the residual stream twice, and the sum should not grow with depth.
            addition_count = 2 * config.layers if name.endswith(("out", "down")) else 1
            nn.init.normal_(module.weight, std=0.02 / math.sqrt(addition_count))
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model.eval()
