"""A GPT-2 with a class head, its labels and its prompt: what is trained, saved and applied."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from data.labelled import Layout
from data.labels import Labels
from gpt2 import GPT2, Runtime, Tokenizer, fingerprint, pretrained
from gpt2.fast.checks import verify_and_prepare_model
from gpt2.saving import Export, Head, export_model
from tasks.batches import Example
from tasks.prompts import Template
from tasks.scoring import ClassScorer
from tasks.settings import TrainingSettings

ADDED_WEIGHT_PREFIX = "scorer."  # the prefix of weights that an edit added to the scorer


@dataclass(frozen=True)
class ClassifierConfig:
    """What a saved classifier needs beside its weights. It is kept in the model's config.json."""

    task: str  # empty for a classifier that transformers saved
    labels: Labels
    template: Template
    tied: bool  # whether the head is rows of the token embedding
    layout: Layout | None = None  # the columns of the training file

    @classmethod
    def read_from_model(cls, model: str | Path) -> Self | None:
        """Return the config of `model`, a hub name or a directory; None if it is no classifier."""
        config = pretrained.peek_config(model)
        fields = (config.get("task_specific_params") or {}).get("classifier")
        if fields:
            labels = Labels(tuple(fields["labels"]["names"]), fields["labels"]["ordered"])
            template = Template(**fields["template"])
            layout = Layout(**fields["layout"]) if fields.get("layout") else None
            return cls(fields["task"], labels, template, fields["tied"], layout)
        class_names = _get_class_names(config)
        if class_names:
            return cls("", Labels.from_spellings(class_names), Template.create_bare(1), tied=False)
        return None

    def to_hugging_face(self) -> dict[str, Any]:
        """Return the entries that a classifier adds to the model's config.json."""
        return {
            "architectures": ["GPT2ForSequenceClassification"],
            "id2label": dict(enumerate(self.labels.names)),
            "label2id": {name: index for index, name in enumerate(self.labels.names)},
            "task_specific_params": {"classifier": asdict(self)},
        }


def _get_class_names(config: dict[str, Any]) -> list[str]:
    """Return the name of each row of the head. transformers calls unnamed classes LABEL_0, ..."""
    if "GPT2ForSequenceClassification" not in (config.get("architectures") or []):
        return []
    names = config.get("id2label") or {"0": "0", "1": "1"}
    return [names[str(row)].removeprefix("LABEL_") for row in range(len(names))]


def load_saved_head(model: str | Path, labels: Labels) -> Tensor:
    """Return the head (classes, W) that was saved with `model`, in the order of `labels`."""
    directory = pretrained.resolve_model_directory(model)
    head = pretrained.read_tensors(directory)["score.weight"].float()
    names = _get_class_names(pretrained.read_config(directory)) or labels.names
    class_indices = torch.tensor([labels.index(name) for name in names])  # of each saved row
    return head[class_indices.argsort()]


@dataclass
class Classifier:
    """A scorer with the tokenizer, template and labels that turn texts into class probabilities."""

    scorer: ClassScorer
    tokenizer: Tokenizer
    description: ClassifierConfig

    @classmethod
    def load(
        cls, name: str | Path, runtime: Runtime, token_budget: int = TrainingSettings.token_budget
    ) -> Self:
        """Load a saved classifier for prediction.

        Args:
            name: A hub name, a Hugging Face directory or a run's directory.
            runtime: The device and precision.
            token_budget: The maximum number of tokens in a micro-batch.
        """
        model = GPT2.from_pretrained(name)
        config = ClassifierConfig.read_from_model(name)
        assert config is not None
        runtime = verify_and_prepare_model(model, runtime, decodes=False)
        head = load_saved_head(name, config.labels)
        scorer = ClassScorer(model, runtime, token_budget, head)
        classifier = cls(scorer.to(runtime.device), Tokenizer.from_pretrained(name), config)
        classifier.load_added_weights(name)
        return classifier

    def encode(
        self, inputs: Sequence[Sequence[str]], max_order_count: int = 2
    ) -> list[list[Example]]:
        """Return one list of examples for each order of the texts.

        Args:
            inputs: The texts of each example.
            max_order_count: With 2 or more, a template with `both_orders` also gets them reversed.
        """
        template = self.description.template
        context = self.scorer.model.config.context
        directions = (1, -1)[:max_order_count] if template.both_orders else (1,)
        encoded_orders = [
            [template.encode(texts[::direction], self.tokenizer, context) for texts in inputs]
            for direction in directions
        ]
        truncated_count = sum(was_truncated for _, was_truncated in encoded_orders[0])
        if truncated_count:
            print(
                f"{truncated_count:,} of {len(inputs):,} texts were truncated to fit the model's "
                f"{context} tokens.",
                file=sys.stderr,
            )
        answers = [(index,) for index in range(len(self.description.labels))]
        return [[Example(ids, answers) for ids, _ in order] for order in encoded_orders]

    def compute_logps(self, orders: Sequence[Sequence[Example]]) -> Tensor:
        """Return log-probabilities (inputs, classes), with the logits averaged over `orders`."""
        logps = [torch.stack(self.scorer.score(examples, "predicting")) for examples in orders]
        return torch.stack(logps).mean(dim=0).log_softmax(dim=-1)

    def predict(self, inputs: Sequence[Sequence[str]]) -> Tensor:
        """Return the log-probabilities (inputs, classes) for the texts of each of `inputs`."""
        return self.compute_logps(self.encode(inputs))

    @torch.no_grad()
    def calibrate_head(self, examples: Sequence[Example]) -> None:
        """Make all classes equally likely at the examples' mean features."""
        scorer = self.scorer
        mean = scorer.compute_features(examples).mean(dim=0).to(scorer.runtime.device)  # (W,)
        logits = scorer.get_head_weight() @ mean  # (classes,)
        scorer.shift_head(torch.outer(logits.mean() - logits, mean / mean.square().sum()))

    def compute_probe_outputs(self) -> Tensor:
        """Return the flattened log-probabilities of fixed hidden states, to detect edited code."""
        scorer = self.scorer
        with fingerprint.eval_mode(scorer):
            features = scorer.features(*scorer.create_probe_hidden_states())
            return scorer.compute_class_logps(features).flatten().cpu()

    def get_added_weights(self) -> dict[str, Tensor]:
        """Return the weights that an edit added to the scorer, by their names in the saved file."""
        weights = self.scorer.state_dict()
        names = [name for name in weights if name != "head" and not name.startswith("model.")]
        return {ADDED_WEIGHT_PREFIX + name: weights[name] for name in names}

    def load_added_weights(self, name: str | Path) -> None:
        """Load the added weights that the model `name` has, and verify the probe's outputs."""
        directory = pretrained.resolve_model_directory(name)
        saved_weights = pretrained.read_tensors(directory)
        for key, weight in self.get_added_weights().items():
            weight.copy_(saved_weights.get(key, weight))
        fingerprint.verify_saved_outputs(directory, "head", self.compute_probe_outputs)

    def export_model(self) -> Export:
        """Return the files of a Hugging Face directory for sequence classification."""
        scorer = self.scorer
        outputs = self.compute_probe_outputs()
        head = scorer.get_head_weight().detach()
        # transformers applies the head to the last token's hidden state.
        hidden_states = scorer.create_probe_hidden_states()[0]  # (B, T, W)
        transformers_logits = hidden_states[:, -1] @ head.T
        transformers_outputs = transformers_logits.log_softmax(dim=-1).flatten().cpu()
        additions = Head(
            config=self.description.to_hugging_face(),
            weights={"score.weight": head, **self.get_added_weights()},
            probe=outputs,
            modules=(ClassScorer.__module__,),
            edited=not fingerprint.outputs_match(outputs, transformers_outputs),
        )
        return export_model(scorer.model, self.tokenizer, additions)
