"""Complete sonnets from their openings, by constrained beam search or by plain sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from data.poems import join_lines, split_verse_lines
from tasks.generation.generator import TextGenerator
from tasks.sonnet.verse.lexicon import Lexicon
from tasks.sonnet.verse.search import ConstrainedBeamSearch

GPU_BEAM_SIZE = 32
CPU_BEAM_SIZE = 8


def parse_opening(text: str) -> str:
    """Convert `text` from a command line, where " / " may separate lines, into a prompt."""
    return join_lines(split_verse_lines(text.replace(" / ", "\n")))


@dataclass
class SonnetGenerator:
    """Completes sonnets.

    Attributes:
        generator: The model, its tokenizer and the seed.
        training_poems: These only tell the search which words and rhymes exist.
        decoding: "form" for the search, or "plain" for sampling.
        candidates: The beam size. The default depends on the device.
    """

    generator: TextGenerator
    training_poems: Sequence[str]
    decoding: str = "form"
    candidates: int | None = None

    @cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(self.generator.tokenizer, self.training_poems)

    def complete_openings(self, openings: Sequence[str]) -> list[str]:
        """Return each of `openings` followed by the rest of its poem."""
        generator = self.generator
        if self.decoding == "plain":
            return generator.complete_prompts(openings)
        runtime = generator.scorer.runtime
        default_beam_size = GPU_BEAM_SIZE if runtime.device.type == "cuda" else CPU_BEAM_SIZE
        with runtime.decoding(generator.model):
            search = ConstrainedBeamSearch(generator.model, generator.tokenizer, self.lexicon)
            return search.generate_sonnets(
                openings, self.candidates or default_beam_size, generator.seed
            )
