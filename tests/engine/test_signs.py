"""SIGNS against its plain loop, and its mean over every possible draw against EXACT."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from ewc_nb import EWC, Batched, Exact, Signs, audit, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.core.seeds import generator_for
from ewc_nb.engine import diagonal, estimators
from ewc_nb.engine.directions import draw_signs
from helpers import Net, assert_same, randomized, small_problem, zero_model


def mean_over_all_signs(monkeypatch, shape, fisher):
    """A Hadamard matrix's columns are pairwise independent signs, which is all that a mean of squares can tell."""
    table = torch.ones(1, 1)
    while len(table) < shape[0] * shape[1]:
        table = torch.kron(table, torch.tensor([[1.0, 1], [1, -1]]))
    found = []
    for signs in table:
        rows = iter(signs[: shape[0] * shape[1]].view(shape))
        monkeypatch.setattr(estimators, "draw_signs", lambda p, _, r=rows: torch.stack([*itertools.islice(r, len(p))]))
        found.append(fisher())
        assert next(rows, None) is None
    return {name: torch.stack([f[name] for f in found]).mean(0) for name in found[0]}


@pytest.mark.parametrize("classes", [None, [3, 0]])
@pytest.mark.parametrize("b", [1, 5, 100])
def test_it_equals_the_loop_in_chunks_of_any_size(monkeypatch, b, classes):
    model, x, _ = small_problem(12, classes=4)
    signs = draw_signs(torch.ones(12, len(classes or range(4))), generator_for(7, "fisher"))
    expected = loops.signs(model, x, signs, b, classes)
    assert_same(fisher_diagonal(model, x, Signs(b), classes=classes, seed=7), expected)
    monkeypatch.setattr(diagonal, "budget", lambda device: 2**14)
    monkeypatch.setattr(diagonal, "BATCH_BYTES", 2**15)
    assert_same(fisher_diagonal(model, x, Signs(b), classes=classes, seed=7), expected)


@pytest.mark.parametrize("b", [1, 2, 3, 5, 32])
def test_its_mean_is_exact_for_any_b_and_a_short_last_batch(monkeypatch, b):
    model, x, _ = small_problem(5)
    mean = mean_over_all_signs(monkeypatch, (5, 3), lambda: fisher_diagonal(model, x, Signs(b)))
    assert_same(mean, loops.exact(model, x))


def test_the_signs_are_fair_and_uncorrelated():
    signs = draw_signs(torch.ones(4000, 70), torch.Generator().manual_seed(0))
    assert signs.abs().eq(1).all()
    assert signs.mean(0).abs().max() < 0.08  # five standard errors
    assert (signs.T @ signs / 4000 - torch.eye(70)).abs().max() < 0.08
    assert (signs[1:] * signs[:-1]).mean(0).abs().max() < 0.08


@pytest.mark.parametrize(("margin", "exact"), [(10.0, 4.54e-5), (20.0, 2.06e-9), (60.0, 8.76e-27)])
def test_a_confident_float32_model(monkeypatch, margin, exact):
    model = zero_model(1, [margin, 0.0])
    mean = mean_over_all_signs(monkeypatch, (3, 2), lambda: fisher_diagonal(model, torch.ones(3, 1), Signs(2)))
    assert mean["bias"].tolist() == approx([exact] * 2, rel=2e-3, abs=0)


def test_ewc_describes_saves_and_loads_it(tmp_path):
    model, x, _ = small_problem()
    ewc, loaded = EWC(model, 3, estimator=Signs(8)), EWC(model, 0)
    ewc.consolidate(x)
    torch.save(ewc.state_dict(), tmp_path / "ewc.pt")
    loaded.load_state_dict(torch.load(tmp_path / "ewc.pt", weights_only=True))
    assert loaded.estimator == Signs(8)
    assert "all 24 examples as SIGNS" in loaded.describe()
    assert "random sign" in loaded.describe()


@pytest.mark.parametrize("b", [1, 2, 32, 10_000])
def test_audit_takes_it_for_none_of_the_five(b):
    report = audit(lambda model, loader: fisher_diagonal(model, loader, Signs(b)))
    assert report.labels == "unknown"
    assert report.nearest is None


def position_by_position(model, logits_of, kept):
    """The mean over examples of the sum over their kept positions of EXACT."""

    def terms():
        for i, keep in enumerate(kept):
            for log_py in logits_of(i)[keep].log_softmax(-1).flatten():
                yield log_py.exp().item(), log_py

    return loops.mean_square(model, terms(), len(kept))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embedding(input_ids).cumsum(1).tanh())


IDS = torch.tensor([[1, 2, 3], [4, 1, 0], [2, 0, 0]])
LABELS = torch.tensor([[-100, 2, 1], [0, 1, 1], [-100, -100, -100]])


@pytest.mark.parametrize(
    ("data", "kept"),
    [
        (IDS, IDS >= 0),
        ({"input_ids": IDS, "attention_mask": IDS > 0}, IDS > 0),
        ((IDS, LABELS), LABELS >= 0),
        ({"input_ids": IDS, "attention_mask": IDS > 0, "labels": LABELS}, (IDS > 0) & (LABELS >= 0)),
    ],
)
def test_tokens_count_unless_padded_or_ignored(monkeypatch, data, kept):
    model = randomized(Tagger())
    mean = mean_over_all_signs(monkeypatch, (int(kept.sum()), 3), lambda: fisher_diagonal(model, data, Signs(2)))
    assert_same(mean, position_by_position(model, lambda i: model(IDS[i : i + 1])[0], kept))


def test_a_generate_method_does_not_make_a_hugging_face_model():
    model = randomized(Tagger())
    expected = fisher_diagonal(model, (IDS, LABELS), Signs(), seed=0)
    model.generate = lambda ids: ids  # as in most hand-written language models, whose labels are already shifted
    assert_same(fisher_diagonal(model, (IDS, LABELS), Signs(), seed=0), expected)


def test_pixels_need_the_classes_last_and_count_unless_void(monkeypatch):
    model, x = randomized(nn.Conv2d(1, 3, 3, padding=1)), torch.randn(2, 1, 2, 2).double()
    y, forward = torch.tensor([[[0, 255], [2, 1]], [[255, 255], [1, 1]]]), lambda model, x: model(x).movedim(1, -1)
    for data in (x, (x, y)):
        with pytest.raises(ValueError, match="movedim"):
            fisher_diagonal(model, data, Signs())
    with pytest.raises(ValueError, match=r"the labels must have the shape \(2, 2, 2\)"):
        fisher_diagonal(model, (x, y[:, 0]), Signs(), forward=forward)
    mean = mean_over_all_signs(monkeypatch, (5, 3), lambda: fisher_diagonal(model, (x, y), Signs(), forward=forward))
    assert_same(mean, position_by_position(model, lambda i: forward(model, x[i : i + 1])[0], y < 255))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Conv2d(1, 3, 2, stride=2), (2, 1, 8, 8)),
        (nn.Sequential(nn.Conv2d(1, 3, 4, stride=4), nn.Upsample(scale_factor=2, mode="bilinear")), (2, 1, 8, 8)),
        (nn.Sequential(nn.ConvTranspose2d(1, 3, 2, stride=2), nn.BatchNorm2d(3), nn.LogSoftmax(1)), (2, 1, 2, 2)),
        (nn.Conv1d(1, 3, 1), (2, 1, 5)),
    ],
)
def test_classes_before_the_positions_are_refused_at_any_resolution(model, shape):
    x = torch.randn(shape)
    for data in (x, {"input": x}):
        with pytest.raises(ValueError, match="movedim"):
            fisher_diagonal(model, data, Signs())
    fisher = fisher_diagonal(model, x, Signs(), forward=lambda model, x: model(x).movedim(1, -1))
    assert all(f.any() for f in fisher.values())


@pytest.mark.parametrize("estimator", [Exact(), Batched()], ids=str)
def test_the_others_point_to_it(estimator):
    with pytest.raises(ValueError, match=r"use the estimator Signs\(\)"):
        fisher_diagonal(Tagger(), (IDS, LABELS), estimator)


def test_it_takes_a_stream_without_holding_it():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in x:
                read.append(1)
                yield row

    def forward(net, rows):
        seen.append(len(read))
        return net.model(rows)

    (model, x, _), read, seen = small_problem(150), [], []
    fisher_diagonal(Net(forward, model=model), Stream(), Signs(4))
    assert sorted(set(seen)) == [64, 128, 150]


@pytest.mark.slow
def test_a_causal_language_model_counts_the_positions_of_its_own_loss(monkeypatch):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=5, n_positions=4, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, labels = randomized(GPT2LMHeadModel(config)), torch.tensor([[-100, -100, 3], [4, 1, -100], [2, -100, -100]])
    data = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "labels": labels}
    kept = torch.tensor([[False, True, False], [True, False, False], [False] * 3])
    output = model(**data)
    assert output.loss.item() == approx(F.cross_entropy(output.logits[kept], torch.tensor([3, 1])).item())
    mean = mean_over_all_signs(monkeypatch, (2, 5), lambda: fisher_diagonal(model, data, Signs(2)))
    assert_same(mean, position_by_position(model, lambda i: model(IDS[i : i + 1]).logits[0], kept), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapper_does_not_change_which_positions_count(wrap):
    from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

    data = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "labels": LABELS}
    causal = GPT2LMHeadModel(GPT2Config(vocab_size=5, n_positions=4, n_embd=4, n_layer=1, n_head=2))
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=5, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2))
    for model, batch in ((causal, data), (t5, data | {"decoder_input_ids": IDS})):
        bare, wrapped = (fisher_diagonal(m, batch, Signs(), seed=0) for m in (model, wrap(model)))
        assert_same(dict(zip(bare, wrapped.values(), strict=True)), bare)


@pytest.mark.slow
def test_a_lora_tagger_counts_each_position_by_its_own_label():
    from peft import LoraConfig, get_peft_model  # whose every model has a generate method
    from transformers import BertConfig, BertForTokenClassification

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 4}
    tagger = BertForTokenClassification(BertConfig(vocab_size=5, num_labels=3, **sizes))
    model = randomized(get_peft_model(tagger, LoraConfig(task_type="TOKEN_CLS")))
    data = {"input_ids": IDS, "labels": LABELS}
    expected = fisher_diagonal(model, data, Signs(), forward=lambda model, x: model(**x).logits, seed=0)
    assert_same(fisher_diagonal(model, data, Signs(), seed=0), expected)
