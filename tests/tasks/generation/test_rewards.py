"""Loading, identifying and calling reward functions."""

import pytest

from data import InputError
from tasks.generation.rewards import Prompt, load_reward
from tasks.text import example_rewards

SOURCE = "def score(prompt, answer):\n    return len(answer)\n"


@pytest.fixture
def load_source(tmp_path):
    def load(source, name="reward.py"):
        path = tmp_path / name
        path.write_text(source, encoding="utf-8")
        return load_reward(f"{path}:score")

    return load


def score_answer(reward, **columns):
    (score,) = reward.score([Prompt("0", "Q", columns)], ["abc"], runtime=None)
    return score


def test_hash_follows_the_code_and_ignores_comments_and_the_path(load_source):
    original = load_source(SOURCE).sha256
    commented = "# A comment.\n" + SOURCE.replace(":\n", ':\n    """A docstring."""\n')
    assert load_source(commented, "moved.py").sha256 == original
    assert load_source(SOURCE.replace("len(answer)", "len(answer) + 100")).sha256 != original


def test_edit_of_an_imported_file_changes_hash_and_score(load_source, tmp_path):
    source = "from reward_constants import BONUS\nscore = lambda prompt, answer: BONUS\n"
    rewards = []
    for bonus in (1, 100):
        (tmp_path / "reward_constants.py").write_text(f"BONUS = {bonus}\n", encoding="utf-8")
        rewards.append(load_source(source))
    assert rewards[0].sha256 != rewards[1].sha256
    assert [score_answer(reward) for reward in rewards] == [1, 100]


def test_function_gets_only_the_columns_that_it_names(load_source):
    reward = load_source("score = lambda p, a, truth, scale=1, **rest: scale * truth + len(rest)")
    assert (reward.required_columns, reward.optional_columns) == (["truth"], ["scale"])
    assert score_answer(reward, truth=2, other=5) == 2
    assert score_answer(reward, truth=2, scale=10) == 20


@pytest.mark.parametrize("value", ["torch.tensor([3.0])", "numpy.array([3])", "numpy.float32(3)"])
def test_tensor_with_one_element_is_a_number(load_source, value):
    assert score_answer(load_source(f"import numpy, torch\nscore = lambda p, a: {value}")) == 3


@pytest.mark.parametrize(
    "value", ["torch.tensor([0.25, 0.75])", "numpy.ones(2)", "[1, 2]", "'3'", "float('inf')"]
)
def test_anything_but_one_finite_number_is_refused(load_source, value):
    reward = load_source(f"import numpy, torch\nscore = lambda p, a: {value}")
    with pytest.raises(InputError, match="must be one number"):
        score_answer(reward)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("score = lambda answer: 1", r"expected a function of \(prompt, answer\)"),
        ("def score(:", "SyntaxError"),
        ("\nraise KeyError", "line 2: KeyError"),
        ("other = 1", "has no function score"),
    ],
)
def test_invalid_file_is_refused_when_loaded(load_source, source, message):
    with pytest.raises(InputError, match=message):
        load_source(source)


def test_demo_reward_handles_negation_and_ignores_repeats():
    good = example_rewards.positive("", "good")
    assert good == example_rewards.positive("", "good good")
    assert good > 0.5 > example_rewards.positive("", "not very good")
