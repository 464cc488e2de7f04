"""Which tokens and pixels count: each case is right, or refused with the way to say it."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from ewc_nb import EWC, Signs, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.core.seeds import generator_for
from ewc_nb.engine.directions import draw_signs
from helpers import Net, assert_same, randomized

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = torch.tensor([[1, 2, 3, 4], [4, 1, 2, 0], [2, 3, 0, 0]])
MASK = (IDS > 0).long()
ANSWERS = IDS.where((IDS > 0) & (torch.arange(4) > 0), -100)  # the first token is the prompt
NEXT = F.pad(ANSWERS[:, 1:], (0, 1), value=-100)
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": ANSWERS}


def signs(model, data, **options):
    return fisher_diagonal(model, data, Signs(), seed=0, **options)


def by_formula(model, logits, keep):
    """SIGNS for one batch, with the same signs."""
    log_p = logits[keep].log_softmax(-1)
    epsilon = draw_signs(log_p.detach(), generator_for(0, "fisher"))
    return loops.mean_square(model, [(1, (log_p.detach().exp().sqrt() * epsilon * log_p).sum())], len(logits))


def next_token(batch):
    x = {key: batch[key] for key in ("input_ids", "attention_mask")}
    return x, F.pad(batch["labels"][:, 1:], (0, 1), value=-100)


class Tagger(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, classes)

    def forward(self, input_ids, attention_mask=None, **more):
        return self.head(self.embedding(input_ids).cumsum(1).tanh())


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels=None):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels).logits


def test_labels_that_repeat_the_tokens_need_unpack():
    model = randomized(Tagger())
    renamed = {"tokens": IDS, "y": ANSWERS}
    for data, forward in ((BATCH, None), ((IDS, ANSWERS), None), (renamed, lambda m, x: m(x["tokens"]))):
        with pytest.raises(ValueError, match=r"next label.*unpack="):
            signs(model, data, forward=forward)
    expected = by_formula(model, model(IDS), NEXT >= 0)
    assert_same(signs(model, BATCH, unpack=next_token), expected)
    assert_same(signs(model, (IDS, NEXT)), expected)
    EWC(model, 1.0, estimator=Signs()).consolidate(BATCH, unpack=next_token)


def test_a_segmentation_mask_under_another_name_needs_unpack():
    model, images = randomized(nn.Conv2d(1, 3, 1)), torch.randn(2, 1, 2, 2).double()
    masks = torch.tensor([[[0, 255], [2, 1]], [[255, 255], [1, 1]]])
    for key in ("mask", "annotation"):
        with pytest.raises(ValueError, match=f"'{key}' may say which positions count.*unpack="):
            signs(model, {key: masks, "image": images}, forward=lambda m, x: m(x["image"]).movedim(1, -1))
    options = {"unpack": lambda b: (b["image"], b["mask"]), "forward": lambda m, x: m(x).movedim(1, -1)}
    found = signs(model, {"image": images, "mask": masks}, **options)
    assert_same(found, by_formula(model, model(images).movedim(1, -1), masks < 255))


def test_a_mask_is_noticed_in_an_array_a_list_or_a_tuples_third_field():
    model, images = randomized(nn.Conv2d(1, 3, 1)), torch.randn(3, 1, 2, 2).double()
    masks = torch.tensor([[[0, 255], [2, 1]]] * 3)
    for form in (masks.numpy(), list(masks)):
        with pytest.raises(ValueError, match="'mask' may say which positions count"):
            signs(model, {"image": images, "mask": form}, forward=lambda m, x: m(x["image"]).movedim(1, -1))
    options = {"forward": lambda m, x: m(x).movedim(1, -1)}
    for third in (masks < 255, masks / 7, masks.numpy()):
        with pytest.raises(ValueError, match=r"batch\[2\] may say which positions count"):
            signs(model, (images, masks, third), **options)
    found = signs(model, (images, masks, masks < 255), unpack=lambda batch: batch[:2], **options)
    assert_same(found, by_formula(model, model(images).movedim(1, -1), masks < 255))


@pytest.mark.parametrize("data", [(IDS, NEXT, torch.arange(3)), (IDS, NEXT, ["a", "b", "c"]), (IDS, IDS % 3)])
def test_the_labels_of_tokens_are_not_taken_for_a_mask(data):
    model = randomized(Tagger())
    assert_same(signs(model, data), by_formula(model, model(IDS), data[1] >= 0))


def test_labels_of_0_and_1_need_unpack_only_if_the_model_could_take_them_as_a_mask():
    model, y = randomized(Tagger()), IDS % 2
    expected = by_formula(model, model(IDS), y >= 0)
    assert_same(signs(model, (IDS, y), unpack=lambda batch: batch), expected)
    assert_same(signs(Net(Tagger.forward, embedding=model.embedding, head=model.head), (IDS, y)), expected)


@pytest.mark.parametrize("field", [NEXT >= 0, torch.ones_like(IDS), IDS / 7])
@pytest.mark.parametrize("key", ["loss_mask", "weights"])
def test_a_spare_field_with_an_entry_for_each_position_is_refused_whatever_it_holds(key, field):
    for labels in ({}, {"labels": NEXT}):
        with pytest.raises(ValueError, match=f"'{key}' may say which positions count"):
            signs(Tagger(), {key: field, "input_ids": IDS, "attention_mask": MASK, **labels})


def test_an_objects_labels_are_no_spare_field():
    model = randomized(Tagger())
    batch = SimpleNamespace(input_ids=IDS, attention_mask=MASK, labels=NEXT)
    assert_same(signs(model, batch), by_formula(model, model(IDS), NEXT >= 0))


@pytest.mark.parametrize("steps", [3, 5])
@pytest.mark.parametrize("how", ["transposed", "copied", "viewed"])
def test_an_axis_that_may_be_the_classes_is_refused(how, steps):
    forward = {
        "transposed": lambda m, x: m.head(x).transpose(1, 2),
        "copied": lambda m, x: m.head(x).permute(0, 2, 1).contiguous().log_softmax(1),
        "viewed": lambda m, x: m.whole(x.flatten(1)).view(-1, 3, steps),
    }[how]
    model = randomized(Net(forward, head=nn.Linear(3, 3), whole=nn.Linear(3 * steps, 3 * steps)))
    x, y = torch.randn(4, steps, 3).double(), torch.randint(3, (4, steps))
    for data in (x, (x, y)):
        with pytest.raises(ValueError, match=r"movedim.*unpack="):
            signs(model, data)
    found = signs(model, (x, y), forward=lambda m, x: m(x).movedim(1, -1), unpack=lambda batch: batch)
    assert_same(found, by_formula(model, model(x).movedim(1, -1), y >= 0))


def test_as_many_classes_as_tokens_are_no_doubt_after_a_linear_layer():
    model = randomized(Tagger(classes=4))
    assert_same(signs(model, IDS), by_formula(model, model(IDS), IDS >= 0))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IDS, 5 - IDS), "label 5 is none of the 5 classes, which count from 0"),
        ((IDS, IDS / 3), "is none of the 5 classes"),
        ((IDS, torch.full_like(IDS, -100)), "no position that counts"),
        ({"input_ids": IDS, "lengths": MASK.sum(1)}, "where the padding starts"),
        ((IDS, IDS > 0), "may be meant for its argument 'attention_mask'"),
        ((IDS, MASK), "may be meant for its argument 'attention_mask'"),
        ((IDS, MASK.flip(1)), "may be meant for its argument 'attention_mask'"),
        ({"input_ids": IDS, "valid": MASK}, "may be meant for its argument 'attention_mask'"),
        ({"input_ids": IDS, "labels": NEXT, "seq_idx": torch.tensor([[0, 0, 1, 1]] * 3)}, "several examples"),
        ({"input_ids": IDS, "position_ids": torch.tensor([[0, 1, 0, 1]] * 3)}, "a row holds several examples"),
    ],
)
def test_what_cannot_be_right_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        signs(Tagger(), data)


def test_the_advice_for_several_labels_at_once_gives_a_bernoulli_fisher():
    model, x = nn.Linear(1, 3), torch.ones(200, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    data = x, torch.tensor([[1.0, 0, 1]] * 200)
    with pytest.raises(ValueError, match=r"F\.pad\(model\(x\)\[\.\.\., None\], \(1, 0\)\)"):
        signs(model, data)
    options = {"forward": lambda model, x: F.pad(model(x)[..., None], (1, 0))}
    fisher = fisher_diagonal(model, data, Signs(1), seed=0, **options)
    assert fisher["bias"].tolist() == pytest.approx([0.25] * 3, abs=0.07)  # p(1 − p), within four standard errors


def test_a_model_that_needs_the_labels_as_an_input_is_told_from_one_that_only_takes_them():
    class Forced(Tagger):
        def forward(self, input_ids, target=None):
            return super().forward(input_ids if target is None else target.clamp(min=0).roll(1, 1))

    class WithLoss(Tagger):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            return logits if labels is None else F.cross_entropy(logits.mT, labels)

    model, batch = randomized(Forced()), {"input_ids": IDS, "target": NEXT}
    for data in (batch, (IDS, NEXT)):
        with pytest.raises(ValueError, match="depend on its argument 'target'"):
            signs(model, data)
    found = signs(model, batch, unpack=lambda batch: (batch, batch["target"]))
    assert_same(found, by_formula(model, model(**batch), NEXT >= 0))
    model = randomized(WithLoss())
    assert_same(signs(model, (IDS, NEXT)), by_formula(model, model(IDS), NEXT >= 0))


def test_autocast_is_not_taken_for_an_effect_of_the_labels():
    class Casting(Tagger):
        @torch.autocast("cpu")
        def forward(self, input_ids, labels=None):
            return super().forward(input_ids).float()

    model = Casting()
    assert_same(signs(model, (IDS, NEXT)), by_formula(model, Tagger.forward(model, IDS), NEXT >= 0), 1e-5)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=5, n_positions=16, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return randomized(GPT2LMHeadModel(config))


@pytest.mark.slow
def test_a_causal_model_that_is_wrapped_or_has_a_forward():
    inner = gpt2()
    wrapped, logits = Wrapper(inner).eval(), inner(IDS, attention_mask=MASK).logits
    assert_same(signs(inner, BATCH), by_formula(inner, logits, NEXT >= 0), 1e-6)
    assert_same(signs(inner, BATCH | {"labels": NEXT}), by_formula(inner, logits, NEXT >= 0), 1e-6)  # no second shift
    for model, options in ((wrapped, {}), (inner, {"forward": lambda m, x: m(**x).logits})):
        for unpack in (None, lambda batch: (next_token(batch)[0], batch["labels"])):
            with pytest.raises(ValueError, match=r"F\.pad\(batch\['labels'\]"):
                signs(model, BATCH, unpack=unpack, **options)
        expected = by_formula(model, logits, NEXT >= 0)
        assert_same(signs(model, BATCH, unpack=next_token, **options), expected, 1e-6)
        assert_same(signs(model, BATCH | {"labels": NEXT}, **options), expected, 1e-6)
    with pytest.raises(ValueError, match="next label"):
        signs(wrapped, BATCH | {"labels": IDS.where(torch.arange(4) == 3, -100)})  # an answer of one token
    with pytest.raises(ValueError, match="may be meant for its argument"):
        signs(inner, {"input_ids": IDS, "mask": MASK})


@pytest.mark.slow
def test_packed_rows_and_virtual_tokens():
    from peft import PromptTuningConfig, get_peft_model
    from transformers import DataCollatorWithFlattening

    texts = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 1]}]
    with pytest.raises(ValueError, match="a row holds several examples"):
        signs(gpt2(), DataLoader(texts, 2, collate_fn=DataCollatorWithFlattening()))
    model = get_peft_model(gpt2(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).double().eval()
    for data in (BATCH, {"input_ids": IDS}):
        with pytest.raises(ValueError, match="unpack="):
            signs(model, data)
    labels = F.pad(ANSWERS, (1, 1), value=-100)  # two places later, and then the next label
    found = signs(model, BATCH, unpack=lambda batch: (next_token(batch)[0], labels))
    assert_same(found, by_formula(model, model(input_ids=IDS, attention_mask=MASK).logits, labels >= 0), 1e-6)


@pytest.mark.slow
def test_an_encoder_decoder_gets_its_labels():
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    bart = randomized(BartForConditionalGeneration(BartConfig(vocab_size=9, d_model=4, init_std=0.3, **sizes)))
    labels = torch.tensor([[5, 6, -100, -100], [7, 8, 5, 6], [6, 5, 7, -100]])
    batch = BATCH | {"labels": labels}
    logits = bart(**batch).logits
    for model, options in (
        (bart, {}),
        (Wrapper(bart), {}),
        (bart, {"forward": lambda m, x: m(**x).logits}),
        (bart, {"unpack": lambda batch: (batch, batch["labels"])}),
    ):
        assert_same(signs(model, batch, **options), by_formula(model, logits, labels >= 0), 1e-6)
    with pytest.raises(ValueError, match="depend on its argument 'labels'"):
        signs(bart, (IDS, labels))
