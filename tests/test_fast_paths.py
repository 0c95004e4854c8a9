"""Packing, shared prompts, the cache and the CPU kernels all equal the plain pass."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import fake_cuda
import pytest
import torch
from helpers import compute_answer_logps, get_gradients
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gpt2.model
from gpt2 import GPT2, Sampling, generate
from gpt2.cache import Cache
from gpt2.fast import cpu_kernels, fused_head
from gpt2.fast.branching import Branches
from gpt2.fast.prepared_weights import PreparedWeights, get_max_prepacked_rows
from gpt2.fast.runtime import Runtime
from gpt2.lora import add_lora, merge_lora_weights
from gpt2.packing import pack
from tasks.batches import Example
from tasks.scoring import ClassScorer, TextScorer

CPU = Runtime.choose("cpu", "fp32")
EXAMPLES = [
    Example([7, 8, 9, 10], [[1, 2, 3], [4], [5, 6]]),
    Example([7, 8, 11], [list(range(20, 160))]),
    Example([7, 8, 12, 13, 14, 15], [[9, 9], [1200]]),
]


def compute_plain_logp(model, prompt, answer):
    logps = model.logits(model(torch.tensor([prompt + answer])))[0].log_softmax(dim=-1)
    return logps[len(prompt) - 1 : -1].gather(1, torch.tensor(answer)[:, None]).sum()


@pytest.mark.parametrize(
    "runtime",
    [CPU, replace(CPU, graphs=True), Runtime(CPU.device)],
    ids=["packed", "padded to buckets", "unpacked"],
)
def test_shared_prompts_equal_the_plain_pass_with_gradients(model, runtime):
    forked = Example([7, 8, 9, 10, 11], [[3, 4], [9, 10, 11], [5], [1, 2]], forks=[4, 2, 2, 5])
    examples = [*EXAMPLES, forked]
    expected = torch.stack(
        [
            compute_plain_logp(model, example.prompt[:fork], answer)
            for example in examples
            for answer, fork in zip_longest(example.answers, example.forks)
        ]
    )
    weights = torch.linspace(-1, 1, len(expected))
    (expected @ weights).backward()
    expected_gradient = get_gradients(model)
    model.zero_grad()
    packed = compute_answer_logps(TextScorer(model, runtime, 2048), examples)
    (packed @ weights).backward()
    assert_close(packed, expected)
    assert_close(get_gradients(model), expected_gradient, atol=2e-4, rtol=1e-4)


def test_an_example_is_the_same_alone_and_in_any_batch(model):
    scorer = ClassScorer(model, CPU, 2048, [3, 4])
    alone = torch.stack([model(torch.tensor([item.prompt]))[0, -1] for item in EXAMPLES])
    assert_close(scorer.compute_features(EXAMPLES), alone)
    assert_close(scorer.compute_features(EXAMPLES[::-1] * 30)[-3:], alone.flip(0))


tokens = st.lists(st.integers(1, 3), min_size=1, max_size=90)


@given(
    st.lists(st.tuples(tokens, st.lists(tokens, max_size=3)), min_size=1, max_size=12),
    st.booleans(),
    st.booleans(),
    st.randoms(),
)
def test_each_packed_token_sees_exactly_its_own_past(batch, rounded, share_rows, random):
    def pasts(packed):
        mask = packed.mask()[:, 0]
        for index in packed.read.tolist():
            row, column = divmod(index, packed.ids.size(1))
            seen = mask[row, column]
            assert packed.positions[row, seen].tolist() == list(range(seen.sum()))
            yield packed.ids[row, seen].tolist()

    prompts, answers = map(list, zip(*batch, strict=True))
    answers[0].append([1, 2])
    forks = [[random.randint(1, len(prompt)) for _ in replies] for prompt, replies in batch]
    before_tokens = [
        prompt[:fork] + answer[:done]
        for (prompt, replies), points in zip(batch, forks, strict=True)
        for answer, fork in zip(replies, points, strict=True)
        for done in range(len(answer))
    ]
    for expected, given_answers, points in ((prompts, None, None), (before_tokens, answers, forks)):
        actual = list(pasts(pack(prompts, given_answers, rounded, points, share_rows)))
        assert actual == expected


def test_padding_is_not_taken_for_a_token_with_its_id(model):
    examples = [Example(prompt, [[0]]) for prompt in ([4, 1, 2, 3], [4, 5, 6], [4, 0, 0])]
    alone = torch.stack([model(torch.tensor([item.prompt]))[0, -1] for item in examples])
    scorer = ClassScorer(model, CPU, 2048, [3, 4])
    assert_close(CPU.compute_hidden_states(model, scorer.build_inputs(examples)[0]), alone)


def test_prompt_continuation_adds_no_tokens():
    assert pack([[1, 2, 3, 4, 5]], [[[3, 4, 5], [9, 9]]], forks=[[2, 2]]).ids.numel() == 5


def test_answers_that_begin_alike_share_their_tokens_and_predictions(model):
    example = Example([1, 2], [[3, 4, 5, 6], [7], [3, 4, 8, 9], [3, 4]])
    scorer = TextScorer(model, CPU, 2048)
    packed, targets = scorer.build_inputs([example])
    assert packed.ids.tolist() == [[1, 2, 3, 4, 5, 8]]
    assert sorted(targets.ids.tolist()) == [3, 4, 5, 6, 7, 8, 9]
    alone = [scorer.score([Example([1, 2], [answer])])[0] for answer in example.answers]
    assert_close(scorer.score([example])[0], torch.cat(alone))


def test_packing_adds_under_five_percent_padding():
    sizes = torch.randint(20, 60, (20, 32), generator=torch.Generator().manual_seed(0))
    slots = sum(
        pack([[n] * size for n, size in enumerate(item)]).ids.numel() for item in sizes.tolist()
    )
    assert slots < 1.05 * sizes.sum()


@pytest.mark.parametrize("chunk", [1, 5])
def test_cached_pass_equals_the_full_one(model, chunk):
    ids = torch.arange(40).view(2, 20)
    cache = Cache(model.config)
    with torch.no_grad():
        pieces = [model(part, cache=cache) for part in ids.split(chunk, dim=1)]
        assert_close(torch.cat(pieces, dim=1), model(ids))


@torch.no_grad()
def test_branches_equal_the_plain_pass(model):
    def plain(*texts):
        return torch.stack([model(torch.tensor([text]))[0, -1] for text in texts])

    branches = Branches(model, 2, 32)
    assert_close(branches.extend([[1, 2, 3], [4]]), plain([1, 2, 3], [4]))
    branches.grow([[(0, 5), (0, 6)], [(0, 7), (0, 8)]])
    grown = branches.grow([[(1, 9)], [(1, 11), (0, 12)]])
    assert_close(grown, plain([1, 2, 3, 6, 9], [4, 8, 11], [4, 7, 12]))
    assert_close(branches.extend([[20], [21, 22]]), plain([1, 2, 3, 20], [4, 21, 22]))


def test_patching_attention_changes_every_path(model, tokenizer, monkeypatch):
    CPU.place(model)

    def outputs():
        sampled = generate(model, tokenizer, [[1, 2, 3]], 12, Sampling(0), runtime=CPU)
        with CPU.inference(model):
            branched = Branches(model, 1, 8).extend([[1, 2, 3]])
        return [
            model(torch.tensor([[1, 2, 3]])),
            compute_answer_logps(TextScorer(model, CPU, 2048).train(), EXAMPLES),
            torch.cat(TextScorer(model, CPU, 2048).score(EXAMPLES)),
            compute_answer_logps(ClassScorer(model, CPU, 2048, [3, 4]), EXAMPLES),
            torch.tensor(sampled).float(),
            branched,
        ]

    before, original = outputs(), gpt2.model.attention
    monkeypatch.setattr(gpt2.model, "attention", lambda *arguments: -original(*arguments))
    for old, new in zip(before, outputs(), strict=True):
        assert not torch.allclose(old, new, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_fully_masked_rows_stay_finite(model, precision):
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
    mask[..., 4:, :] = False
    with Runtime.choose("cpu", precision).autocast():
        logits = model.logits(model(torch.arange(6)[None], mask=mask))
    logits.mean().backward()
    assert logits.dtype == torch.float32 and logits.isfinite().all()
    assert all(item.isfinite().all() for item in get_gradients(model).values())


def test_dropout_is_on_in_training_and_off_in_evaluation(tiny_model_path, tokenizer):
    scorer = TextScorer(GPT2.from_pretrained(tiny_model_path, dropout=0.5), CPU, 2048)
    CPU.place(scorer)
    assert not compute_answer_logps(scorer.train(), EXAMPLES).equal(
        compute_answer_logps(scorer, EXAMPLES)
    )
    greedy = [generate(scorer.train().model, tokenizer, [[1]], 9, Sampling(0)) for _ in range(2)]
    assert greedy[0] == greedy[1]
    assert_close(scorer.train().score(EXAMPLES), scorer.train().score(EXAMPLES), atol=0, rtol=0)


def test_cpu_gelu_equals_torchs():
    x = torch.linspace(-30, 30, 2001, requires_grad=True)
    actual, theirs = cpu_kernels.SigmoidGELU("tanh")(x), torch.nn.GELU("tanh")(x)
    assert_close(actual, theirs)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(theirs.sum(), x))


def test_cpu_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = cpu_kernels.BulkDropout(0.1)(torch.ones(100_001, 4))
    assert_close((dropped == 0).float().mean(dim=0), torch.full((4,), 0.1), atol=0.004, rtol=0)
    assert dropped.mean().item() == pytest.approx(1, abs=0.003)


@torch.no_grad()
def test_prepacked_decoding_equals_plain(model):
    ids = torch.arange(12).view(3, 4)
    with CPU.inference(model):
        fast = [model.logits(model(ids)) for _ in range(2)]  # laid out on the second use
    assert_close(fast, [model.logits(model(ids))] * 2)


@torch.no_grad()
def test_many_rows_go_back_to_the_usual_product_after_few(model):
    if not get_max_prepacked_rows("fp32"):
        pytest.skip("this CPU has no use for oneDNN's layout")
    few, many = torch.arange(4)[None], torch.arange(12).view(3, 4)
    with PreparedWeights(model.token_embedding.weight, torch.float32, max_prepacked_rows=4):
        fast = [model.logits(model(ids)) for ids in (few, few, many)]
    assert_close(fast, [model.logits(model(ids)) for ids in (few, few, many)])


def test_the_low_precision_head_keeps_large_logits_accurate(model):
    with torch.no_grad():
        model.token_embedding.weight += 3  # logits near -100, like the real GPT-2's
    hidden = torch.randn(20, 32, generator=torch.Generator().manual_seed(0)) - 1
    runtime, exact = Runtime.choose("cpu", "bf16"), model.logits(hidden)
    with runtime.inference(model):
        fast = model.logits(hidden)
    naive = hidden.bfloat16() @ model.token_embedding.weight.bfloat16().T
    assert 0 < (fast - exact).abs().max() < 0.02 < (naive - exact).abs().mean()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_fused_head_equals_cross_entropy_with_gradients(model, monkeypatch, precision):
    monkeypatch.setattr(fused_head, "CHUNK_TOKENS", 8)
    with torch.no_grad():
        model.token_embedding.weight += 3
    random = torch.Generator().manual_seed(0)
    hidden = (torch.randn(20, 32, generator=random) - 1).requires_grad_()
    targets, weights = torch.tensor([*range(0, 1200, 70), -100, 0]), torch.linspace(-1, 1, 20)

    def results(runtime):
        logps = TextScorer(model, runtime, 2048).compute_token_logps(hidden, targets)
        return logps, *torch.autograd.grad(logps @ weights, [hidden, model.token_embedding.weight])

    fused, plain = results(Runtime.choose("cpu", precision)), results(Runtime(CPU.device))
    for actual, expected in zip(fused, plain, strict=True):
        assert (
            0
            < (actual - expected).norm()
            < (1e-3 if precision == "fp32" else 0.02) * expected.norm()
        )


def test_tied_embedding_gradient_equals_plain_gradient(model):
    def compute_gradient(runtime):
        model.zero_grad()
        scorer = ClassScorer(model, runtime, 2048, [3, 7])
        logps, nll = scorer(*scorer.build_inputs(EXAMPLES, with_prompt_nll=True))
        (logps[0] + nll.sum()).backward()
        return get_gradients(model)

    assert_close(compute_gradient(CPU), compute_gradient(Runtime(CPU.device)), atol=2e-4, rtol=1e-4)


def test_a_students_own_activation_is_not_replaced(model):
    model.blocks[0].mlp.activation = torch.nn.ReLU()
    CPU.place(model)
    assert [type(item.mlp.activation) for item in model.blocks] == [
        torch.nn.ReLU,
        cpu_kernels.SigmoidGELU,
    ]


def test_lora_starts_unchanged_and_merges_exactly(model):
    ids = torch.arange(8)[None]
    before = model(ids)
    add_lora(model, rank=2)
    assert model(ids).equal(before)
    learning = [item for item in model.parameters() if item.requires_grad]
    assert sum(item.numel() for item in learning) == 2 * 2 * 16 * 32
    for weight in learning:
        torch.nn.init.normal_(weight, std=0.1)
    merged = GPT2(model.config).eval()
    merged.load_state_dict(merge_lora_weights(model))
    assert_close(merged(ids), model(ids))


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=12))
def test_row_is_full_prefix_tree_across_prompts(prompts):
    prefixes = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    assert pack(prompts).ids.shape == (1, len(prefixes))


def test_prompts_with_long_common_prefix_share_a_row():
    prompts = [[topic] * 40 + [question] * 20 for question in (7, 8) for topic in (1, 2, 3)]
    assert pack(prompts, rounded=True).ids.shape == (3, 128)
    assert pack(prompts).ids.numel() == 3 * (40 + 2 * 20)


def test_every_module_receives_the_packed_rows(model):
    shapes = set()
    for block in model.blocks:
        for module in (block, block.attention, block.mlp):
            module.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    examples = [Example([index] * 90, [[1, 2]]) for index in range(6)]
    scorer = TextScorer(model, CPU, 2048)
    compute_answer_logps(scorer, examples)
    rows = scorer.build_inputs(examples)[0].ids
    assert len(rows) > 1
    assert shapes == {(*rows.shape, model.config.width)}


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gradient_checkpointing_gives_the_same_gradient(
    tiny_model_path, monkeypatch, precision, use_reentrant
):
    runtime = Runtime.choose("cpu", precision)
    scorer = TextScorer(GPT2.from_pretrained(tiny_model_path, dropout=0.1), runtime, 2048)
    runtime.place(scorer)

    def compute_gradient():
        torch.manual_seed(0)
        scorer.zero_grad()
        compute_answer_logps(scorer.train(), EXAMPLES).sum().backward()
        return torch.cat([weight.grad.flatten() for weight in scorer.parameters()])

    expected = compute_gradient()
    forward = gpt2.model.Block.forward
    monkeypatch.setattr(
        gpt2.model.Block,
        "forward",
        lambda *arguments: checkpoint(forward, *arguments, use_reentrant=use_reentrant),
    )
    tolerance = 1e-5 if precision == "fp32" else 0.01
    assert (compute_gradient() - expected).norm() < tolerance * expected.norm()


def test_two_threads_score_and_sample_as_one_does(model, tokenizer):
    CPU.place(model)
    scorer = TextScorer(model, CPU, 2048)
    attention = gpt2.model.attention

    def score_and_sample(index):
        examples = EXAMPLES[index % 3 :]
        answers = generate(model, tokenizer, [[index]], 4, Sampling(0), runtime=CPU)
        return torch.cat(scorer.score(examples)), torch.tensor(answers)

    expected = list(map(score_and_sample, range(30)))
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(score_and_sample, range(30))), expected)
    assert gpt2.model.attention is attention


@pytest.mark.parametrize(
    "edit",
    [
        lambda logits, hidden: logits(hidden) / 2,
        lambda logits, hidden: logits(hidden).div_(2),
        lambda logits, hidden: logits(hidden / 2),
        lambda logits, hidden: logits(hidden).clamp(max=50),
    ],
)
def test_edited_head_is_not_fused(model, monkeypatch, edit):
    assert TextScorer(model, CPU, 2048).fuses_head
    monkeypatch.setattr(model, "logits", partial(edit, model.logits))
    scorer = TextScorer(model, CPU, 2048)
    expected = compute_plain_logp(model, EXAMPLES[1].prompt, EXAMPLES[1].answers[0])
    assert not scorer.fuses_head
    assert_close(compute_answer_logps(scorer, EXAMPLES[1:2])[0], expected)


def test_head_bias_that_starts_at_zero_gets_a_gradient(model, monkeypatch):
    model.head_bias = torch.nn.Parameter(torch.zeros(model.config.vocabulary))
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda hidden: logits(hidden) + model.head_bias)
    compute_answer_logps(TextScorer(model, CPU, 2048), EXAMPLES).sum().backward()
    assert model.head_bias.grad.abs().sum() > 0


def test_compiled_training_scoring_and_decoding_equal_eager(model, tokenizer, compiled_graphs):
    def train(runtime):
        model.zero_grad()
        logps = compute_answer_logps(TextScorer(model, runtime, 2048), EXAMPLES[1:2])
        logps.sum().backward()
        return logps, get_gradients(model)

    def score(runtime):
        return TextScorer(model, runtime, 2048).score(EXAMPLES[1:2])

    def decode(runtime):
        return generate(model, tokenizer, [[1, 2, 3], [4]], 6, Sampling(0), runtime=runtime)

    compiled = Runtime.choose("cpu", "fp32", compiled=True)
    # Both blocks share one graph, and the head's loss has another.
    for compute, graph_count in ((train, 2), (score, 2), (decode, 1)):
        compiled_graphs.clear()
        assert_close(compute(compiled), compute(CPU), atol=1e-4, rtol=1e-4)
        assert len(compiled_graphs) == graph_count
    compiled_graphs.clear()
    model(torch.arange(5)[None])
    assert not compiled_graphs


@pytest.fixture
def compiled_graphs(monkeypatch):
    yield from fake_cuda.record_compiled_graphs(monkeypatch)
