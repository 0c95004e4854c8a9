"""Read, validate and split the poems and preferences of a sonnet run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from data import InputError
from data.poems import OPENING_LINES, Poem, join_lines, read_poems
from data.preferences import Preference, read_preferences
from data.read_log import ReadLog
from data.sampling import log_overlap, sample_subset, split_off_dev
from data.sources import SONNETS, SOURCES
from data.tables import is_table
from tasks import preferences
from tasks.generation.tokenization import PreferenceTokenizer
from tasks.losses import LOSSES
from tasks.options import SonnetOptions
from tasks.preferences import Groups
from tasks.sonnet.verse.pronunciation import split_words


class SonnetData:
    """The data of a sonnet run.

    Attributes:
        poems: All training poems.
        training: Those within `--limit`.
        splits: The poems of "dev" and "test".
        preferences: The tokenised pairs of `--preferences`, or no groups without that option.
    """

    def __init__(
        self,
        options: SonnetOptions,
        files: Mapping[str, Path],
        encoder: PreferenceTokenizer,
        read_log: ReadLog,
    ) -> None:
        self.options = options
        self.files = files
        self.encoder = encoder
        self.read_log = read_log
        poem_files = {split: path for split, path in files.items() if split != "preferences"}
        if not any(map(is_table, poem_files.values())):
            options.reject_unused_options("text_column", "unless the poems are in a table")
        self.splits = {split: self.read_split(split, path) for split, path in poem_files.items()}
        self.poems = self.splits.pop("train")
        if "dev" not in self.splits and options.epochs:
            self.splits["dev"], self.poems = split_off_dev(
                self.poems, files["train"], read_log, keys=lambda poem: [get_poem_key(poem)]
            )
        self.training, _ = sample_subset(self.poems, options.limit, options.seed)
        for split, poems in self.splits.items():
            log_overlap(map(get_poem_key, self.poems), map(get_poem_key, poems), split, read_log)
        self.preferences = self.read_preferences(options.preferences) if options.preferences else []

    def read_split(self, split: str, path: Path) -> list[Poem]:
        """Read the poems of `split` from `path`. Only test poems may lack their endings."""
        poems = read_poems(
            path,
            self.read_log,
            self.options.encoding,
            openings_allowed=split == "test",
            column=self.options.text_column if is_table(path) else None,
        )
        for poem in poems:
            if len(self.encoder.tokenizer.encode_answer(poem.text)) > self.encoder.context:
                raise InputError(
                    f"{path}, line {poem.line}: the poem is longer than the "
                    f"model's {self.encoder.context} tokens. Put a blank line between one poem "
                    "and the next, or train on plain text with train_text.py."
                )
        return poems

    def read_preferences(self, path: Path) -> Groups[Preference]:
        """Read the pairs of `path` that the loss and `--limit` allow."""
        options = self.options
        read_log = self.read_log
        rows, _ = read_preferences(
            path, read_log, options.encoding, options.get_preference_columns()
        )
        preferences.require_columns(path, rows, options.loss)
        chosen_answers = [row.chosen for row in rows]
        are_lines = all("\n" not in answer[:-1] for answer in chosen_answers)
        has_newlines = any(answer.endswith("\n") for answer in chosen_answers)
        prefixes = index_poem_prefixes(self.poems)
        follow_poems = all(row.prompt in prefixes for row in rows)
        are_line_pairs = are_lines and has_newlines and follow_poems
        if are_line_pairs and options.pairs != "lines":
            raise InputError(f"{path}: these are pairs of single lines; add --pairs lines")
        if options.pairs == "lines" and not are_line_pairs:
            raise InputError(
                f"{path}: --pairs lines needs single lines that follow the training poems' own"
            )
        if not are_line_pairs:
            options.reject_unused_options("pairs", "on the pairs of a file")

        groups = self.select_training_pairs(rows, read_log, are_lines and has_newlines)
        groups, _ = sample_subset(groups, options.limit, options.seed)
        preferences.reject_unused_tie_options(groups, options.reject_unused_options)
        first_lines = [tuple(split_words(group[0].prompt.partition("\n")[0])) for group in groups]
        for split, poems in self.splits.items():
            log_overlap(first_lines, map(get_poem_key, poems), split, read_log)
        return groups

    def select_training_pairs(
        self, rows: Sequence[Preference], read_log: ReadLog, are_lines: bool
    ) -> Groups[Preference]:
        """Tokenise `rows`, drop those that the loss cannot train on, and count them in `read_log`.

        If the answers `are_lines`, a final newline is significant: without it, the poem ends.
        """

        def normalize_answer(answer: str) -> str:
            return answer.strip(" ") if are_lines and answer.strip() else answer.strip()

        groups = preferences.drop_invalid_pairs(rows, read_log, normalize_answer)
        groups = self.encode_pairs(groups, read_log, are_lines)
        loss = LOSSES[self.options.loss]
        return preferences.filter_pairs_for_loss(groups, loss, self.options, read_log)

    def encode_pairs(
        self, groups: Groups[Preference], read_log: ReadLog, are_lines: bool
    ) -> Groups[Preference]:
        """Tokenise `groups`. If the answers `are_lines`, one with a newline gets no end token."""
        tokenizer = self.encoder.tokenizer

        def encode_answer(answer: str) -> list[int]:
            if are_lines and answer.endswith("\n"):
                return tokenizer.encode(answer)
            return tokenizer.encode_answer(answer)

        return self.encoder.encode_pairs(groups, read_log, encode_answer)

    def is_course_file(self, split: str) -> bool:
        """The course's scorer pairs poems by position, so no other file makes a submission."""
        course_name = SOURCES["sonnets"].file_names[split]
        return split in self.files and self.files[split].name == course_name


def find_files(options: SonnetOptions) -> dict[str, Path]:
    """Return the data files by role. The user's own override `--data-dir` and the bundled ones."""
    user_files = options.get_user_files()
    if not options.data_dir:
        return user_files if options.train else SONNETS | user_files
    directory_files = SOURCES["sonnets"].find_in_directory(options.data_dir)
    files = directory_files | user_files
    if not files or (options.epochs and "train" not in files):
        raise InputError(f"{options.data_dir}: no sonnets.txt")
    if directory_files.keys() <= user_files.keys():
        options.reject_unused_options("data_dir", "when it adds no file to your own")
    return {"train": SONNETS["train"]} | files  # the search needs the words of some poems


def get_poem_key(poem: Poem) -> tuple[str, ...]:
    """Identify `poem` by the words of its first line, since editions punctuate differently."""
    return tuple(split_words(poem.lines[0]))


def index_poem_prefixes(poems: Sequence[Poem]) -> dict[str, Poem]:
    """Map the opening of each of `poems`, and each longer prefix of whole lines, to the poem."""
    return {
        join_lines(poem.lines[:line_count]): poem
        for poem in poems
        for line_count in range(OPENING_LINES, len(poem.lines))
    }
