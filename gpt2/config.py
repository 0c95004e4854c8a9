"""The sizes of a GPT-2, and their keys in a Hugging Face `config.json`."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self, get_type_hints


class ModelError(ValueError):
    """A model cannot be found or loaded. The message says why."""


HUGGING_FACE_NAMES = {
    "vocabulary": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "norm_epsilon": "layer_norm_epsilon",
    "dropout": "resid_pdrop",
}

EDITED_TYPE = "gpt2-edited"  # a `model_type` that transformers does not know, and so refuses

# transformers can build variants that no released GPT-2 uses. Their weights would load here and
# give wrong outputs, so any other value of these keys is refused. The first value is the default.
SUPPORTED_VALUES = {
    "model_type": ("gpt2", EDITED_TYPE),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 small. A field that you add is set with `--set`, and is saved."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    mlp_width: int | None = None  # four times the width unless set
    norm_epsilon: float = 1e-5
    dropout: float = 0.1

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a copy with these fields replaced, after checking their names and values."""
        field_types = get_type_hints(type(self))
        for name, value in overrides.items():
            if name not in field_types:
                raise ModelError(
                    f"Config in gpt2/config.py has no field {name}; it has {', '.join(field_types)}"
                )
            _validate_type(name, value, field_types[name])
        config = replace(self, **overrides)
        config._validate_ranges()
        return config

    def _validate_ranges(self) -> None:
        sizes = ("vocabulary", "context", "width", "layers", "heads", "mlp_width", "norm_epsilon")
        for name in sizes:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ModelError(f"{name}={value}: expected a positive number")
        if self.width % self.heads != 0:
            raise ModelError(f"heads={self.heads}: expected a divisor of width={self.width}")
        if not 0 <= self.dropout <= 1:
            raise ModelError(f"dropout={self.dropout}: expected a probability from 0 to 1")

    @classmethod
    def from_hugging_face(cls, saved: dict[str, Any]) -> Self:
        """Build a Config from the contents of a `config.json`."""
        for key, supported in SUPPORTED_VALUES.items():
            if key in saved and saved[key] not in supported:
                raise ModelError(
                    f"config.json has {key}={saved[key]!r}; GPT-2 has {supported[0]!r}"
                )
        values = {name: saved[key] for name, key in HUGGING_FACE_NAMES.items() if key in saved}
        # A saved field that Config lacks is left out here, and reported by gpt2.fingerprint.
        added_values = saved.get("added", {})
        for field in fields(cls):
            if field.name in added_values:
                values[field.name] = added_values[field.name]
        return cls(**values)

    def to_hugging_face(self) -> dict[str, Any]:
        """Return the contents of a `config.json`. Fields that GPT-2 lacks go under "added"."""
        saved: dict[str, Any] = {key: values[0] for key, values in SUPPORTED_VALUES.items()}
        for name, key in HUGGING_FACE_NAMES.items():
            saved[key] = getattr(self, name)
        saved["n_ctx"] = self.context  # the key that llama.cpp's converter reads
        saved["attn_pdrop"] = self.dropout
        saved["embd_pdrop"] = self.dropout
        added_values = self.get_added_fields()
        if added_values:
            saved["added"] = added_values
        return saved

    def get_added_fields(self) -> dict[str, Any]:
        """Return the fields that an edit added to this class, with their values."""
        values = asdict(self)
        return {name: values[name] for name in values if name not in HUGGING_FACE_NAMES}


def _validate_type(name: str, value: Any, field_type: Any) -> None:
    """Check the value of a numeric or boolean field. Fields of other types accept any value."""
    if field_type not in (int, int | None, float, bool):
        return
    accepted_type = int | float if field_type is float else field_type
    if not isinstance(value, accepted_type):
        raise ModelError(f"{name}={value!r}: the field's type is {field_type}")
