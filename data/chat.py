"""The plain-text format in which a model sees a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass

ASSISTANT_CUE = "\n\nAssistant:"
# The same text as `format_chat` gives, for transformers' `apply_chat_template`. The `generation`
# blocks mark the tokens that TRL's `assistant_only_loss` trains on.
CHAT_TEMPLATE = r"""
{%- for message in messages -%}
    {{- ('' if loop.first else '\n\n') + (message['role'] | capitalize) + ':' -}}
    {%- if message['role'] == 'assistant' -%}
        {%- generation -%}
            {{- ' ' + (message['content'] | trim) -}}
            {{- eos_token if loop.last and not add_generation_prompt else '' -}}
        {%- endgeneration -%}
    {%- else -%}
        {{- ' ' + (message['content'] | trim) -}}
    {%- endif -%}
{%- endfor -%}
{{- '\n\nAssistant:' if add_generation_prompt else '' -}}
""".strip()


def format_chat(turns: Sequence[tuple[str, str]]) -> str:
    """Return the prompt for the assistant after `turns`, each a role and a text.

    If the last turn is the assistant's, it is a prefill, which the answer continues.
    """
    prompt = "\n\n".join(f"{role.capitalize()}: {text.strip()}" for role, text in turns)
    return prompt if turns[-1][0] == "assistant" else prompt + ASSISTANT_CUE


def is_formatted(prompt: str) -> bool:
    return prompt.startswith(("System: ", "User: ")) and prompt.endswith(ASSISTANT_CUE)


@dataclass(frozen=True)
class PromptFormat:
    """The format of a run's training prompts."""

    chat: bool = False
    ending: str = ""  # the newlines with which all of them ended

    def apply(self, prompt: str) -> str:
        """Return a user's `prompt` in the format that the model was trained on."""
        if self.chat:
            prompt = prompt.strip()
            return prompt if is_formatted(prompt) else format_chat([("user", prompt)])
        prompt = prompt.rstrip(" ")  # a space belongs to the token after it
        return prompt if prompt.endswith(self.ending) else prompt.rstrip("\n") + self.ending
