import json
import shutil

import pytest
import transformers

from gpt2 import LanguageModel, Tokenizer
from gpt2.tokenizer import MAX_WHITESPACE_RUN

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize("character", [" ", "\n", "\u00a0"])
def test_millions_of_whitespace_characters_are_encoded(tokenizer, character):
    text = "My love" + character * 2_000_000 + "is"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("extra_length", [0, 1, 2])
def test_word_after_a_chunked_run_keeps_its_space(tokenizer, extra_length):
    length = MAX_WHITESPACE_RUN + extra_length
    expected = tokenizer.encode(" ") * (length - 1) + tokenizer.encode(" love")
    assert tokenizer.encode(" " * length + "love") == expected


def test_added_token_with_lstrip_takes_a_long_whitespace_run(tokenizer):
    added = {1201: {"content": "<mask>", "lstrip": True}}
    extended = Tokenizer(tokenizer.vocabulary, tokenizer.merges, added)
    text = "My" + " " * 200_000 + "love"
    assert extended.encode(text + " " * 200_000 + "<mask>") == [*tokenizer.encode(text), 1201]


def test_decode_tokens_gives_a_character_to_its_last_token(tokenizer):
    ids = tokenizer.encode("a日b")
    assert tokenizer.decode_tokens(ids) == ["a", "", "", "日", "b"]
    assert tokenizer.decode_tokens(ids[:3]) == ["a", "", "\ufffd"]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE})),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}),
        ),
    ],
    ids=["jinja", "string", "list"],
)
def test_save_keeps_the_chat_template(tiny_model_path, tmp_path, file_name, content):
    source = shutil.copytree(tiny_model_path, tmp_path / "source")
    (source / file_name).write_text(content, encoding="utf-8")
    LanguageModel.from_pretrained(source, "cpu").save(tmp_path / "saved")
    assert Tokenizer.from_pretrained(tmp_path / "saved").chat_template == TEMPLATE
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == TEMPLATE


@pytest.mark.parametrize("replacement", ["other", None])
def test_export_can_replace_or_remove_the_chat_template(tokenizer, replacement):
    with_template = Tokenizer(tokenizer.vocabulary, tokenizer.merges, chat_template=TEMPLATE)
    files = with_template.export_files(chat_template=replacement)
    assert json.loads(files["tokenizer_config.json"]).get("chat_template") == replacement
