"""The recipes of docs/own-model.md, as they are printed there, against the real libraries."""

import copy
import os
import re
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ewc_nb import EWC
from ewc_nb.core import loops
from ewc_nb.engine.estimators import trace
from helpers import ROOT, Net, assert_same, run, small_problem

slow = pytest.mark.slow
SGD = partial(torch.optim.SGD, lr=0.05)
TOLERANCE = {"float32": 1e-3, "fp16": 0.03, "bf16": 0.15}


def recipe(title):
    page = (ROOT / "docs/own-model.md").read_text("utf-8")
    return re.search(rf"### {title}.*?```python\n(.*?)```", page, re.DOTALL)[1]


def follow(title, **names):
    exec(recipe(title), names)
    return names


def weights(model):
    return nn.utils.parameters_to_vector(p for p in model.parameters() if p.requires_grad).detach()


def two_tasks():
    model, x, y = small_problem()
    return model.float(), [(x.float(), y), (-x.float(), y)]


def plain_loop(model, tasks, make_optimizer, lam=100.0, steps=3, clip=0, logits=lambda model, x: model(x)):
    """The weights after online EWC on these (x, y) with full batches. Nothing of the class EWC is used."""
    model = copy.deepcopy(model)
    theta = {name: p for name, p in model.named_parameters() if p.requires_grad}
    fisher = dict.fromkeys(theta, 0)
    anchor = dict.fromkeys(theta, 0)
    for x, y in tasks:
        optimizer = make_optimizer(theta.values())
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(logits(model, x), y).backward()
            if clip:
                nn.utils.clip_grad_norm_(theta.values(), clip)
            sum(lam / 2 * (fisher[name] * (p - anchor[name]) ** 2).sum() for name, p in theta.items()).backward()
            optimizer.step()
        log_p = logits(model, x).log_softmax(1).flatten()
        new = loops.mean_square(model, ((t.exp().item(), t) for t in log_p), len(y))
        fisher = {name: fisher[name] + new[name] for name in theta}
        anchor = {name: p.detach().clone() for name, p in theta.items()}
    return weights(model)


def assert_trained_as(model, loop, tolerance):
    """Relative to what the penalty changes, so that a lost or a doubled penalty gives an error of about 1."""
    expected = loop()
    assert (weights(model) - expected).norm() < tolerance * (loop(lam=0.0) - expected).norm()


@slow
def test_a_causal_language_model(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"end": 0, "a": 1, "b": 2, "c": 3}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    inputs = ["input_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", model_input_names=inputs).save_pretrained(tmp_path)
    config = GPT2Config(vocab_size=4, n_positions=8, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    v = follow("A causal language model", name=tmp_path, texts=["a b c a", "c b"] * 1000)
    rows = [v["model"](torch.tensor([ids])).logits[0, :-1].log_softmax(1) for ids in ([1, 2, 3, 1], [3, 2])]
    exact = loops.mean_square(v["model"], ((t.exp().item(), t) for t in torch.cat(rows).flatten()), 2)
    assert_same(v["fisher"], exact, 0.35)  # four standard errors of 250 batches
    few = DataLoader(v["loader"].dataset[:320], batch_size=8, collate_fn=v["collate"])  # all its batches are alike
    mean_log_p = torch.cat(rows)[range(4), [2, 3, 1, 2]].mean()
    usual = loops.mean_square(v["model"], [(1, mean_log_p)], 1)
    conversion = follow("Carrying a λ over", model=v["model"], loader=few)["conversion"]
    assert conversion.lam == pytest.approx(1e6 * trace(usual) / trace(exact), rel=0.2)
    wrapper = Net(lambda m, x: m.inner(**x).logits, inner=v["model"])
    found = follow("A causal model inside", wrapper=wrapper, loader=v["loader"])["fisher"]
    assert_same(dict(zip(exact, found.values(), strict=True)), exact, 0.35)


def test_a_segmentation_head():
    model, images = nn.Conv2d(1, 3, 3, padding=1), torch.randn(1, 1, 2, 2).repeat(1200, 1, 1, 1)
    masks = torch.tensor([[0, 255], [255, 2]]).repeat(1200, 1, 1)
    log_p = model(images[:1])[0].log_softmax(0).diagonal(dim1=1, dim2=2).flatten()
    exact = loops.mean_square(model, ((t.exp().item(), t) for t in log_p), 1)
    assert_same(follow("A segmentation head", model=model, images=images, masks=masks)["fisher"], exact, 0.35)


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("precision", "optim", "clip"),
    [
        ("float32", "sgd", 0),
        ("float32", "adamw_torch_fused", 0.1),
        ("bf16", "adamw_torch_fused", 0),
        ("fp16", "sgd", 0),
        ("fp16", "adamw_torch_fused", 0),
        ("fp16", "adamw_torch_fused", 0.1),
    ],
)
def test_hugging_faces_trainer_with_accumulation_and_lora(tmp_path, monkeypatch, precision, optim, clip):
    import peft
    from accelerate import Accelerator
    from transformers import BertConfig, BertForSequenceClassification, TrainingArguments, default_data_collator

    def with_scaler(self, *args, init=Accelerator.__init__, **kwargs):
        init(self, *args, **kwargs)
        self.native_amp = True
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    def keep_a_copy(*args, get=peft.get_peft_model):
        model = get(*args)
        copies.append(copy.deepcopy(model))
        return model

    copies = []
    monkeypatch.setattr(peft, "get_peft_model", keep_a_copy)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Trainer keeps its precision there
    if precision == "fp16":  # Accelerate makes no scaler for a CPU
        monkeypatch.setattr(Accelerator, "__init__", with_scaler)

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    base = BertForSequenceClassification(BertConfig(**sizes, **dropout, intermediate_size=8, initializer_range=0.5))
    base.accepts_loss_kwargs = False  # or some versions of Trainer add up this model's losses, in place of their mean
    tasks = [(torch.randint(9, (8, 4)), torch.full((8,), label)) for label in (0, 1)]
    datasets = [[{"input_ids": ids, "labels": int(label)} for ids, label in zip(*task, strict=True)] for task in tasks]
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        max_steps=3,
        optim=optim,
        learning_rate=0.02,
        lr_scheduler_type="constant",
        adam_epsilon=0.1,  # or Adam would blow up the rounding of tiny gradients
        max_grad_norm=clip,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    v = follow("Hugging Face", base_model=base, tasks=datasets, arguments=arguments, collate=default_data_collator)

    optimizer = partial(torch.optim.SGD if optim == "sgd" else partial(torch.optim.Adam, eps=0.1), lr=0.02)
    loop = partial(plain_loop, copies[0], tasks, optimizer, clip=clip, logits=lambda model, x: model(x).logits)
    assert_trained_as(v["model"], loop, TOLERANCE[precision])


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "fused"), [("float32", False), ("bf16", True), ("fp16", False), ("fp16", True)])
def test_lightning_with_a_resume(precision, fused):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    def trainer():
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
        plugins = {
            "float32": None,
            "bf16": MixedPrecision("bf16-mixed", "cpu"),
            "fp16": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024)),
        }[precision]
        return lightning.Trainer(accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, plugins=plugins, **quiet)

    model, tasks = two_tasks()
    first, second = (DataLoader(TensorDataset(*task), 12) for task in tasks)
    names = {"make_model": partial(copy.deepcopy, model), "make_optimizer": partial(SGD, fused=fused)}
    resumed = follow("Lightning", trainer=trainer(), loader=first, **names)["resumed"]
    trainer().fit(resumed, second)
    assert_trained_as(resumed.net, partial(plain_loop, model, tasks, SGD), TOLERANCE[precision])


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision(fused):
    start, tasks = two_tasks()
    model = copy.deepcopy(start)
    ewc = EWC(model, 100.0)
    optimizer = SGD(model.parameters(), fused=fused)  # attached again for the second task, which must not double it
    for x, y in tasks:
        loader = DataLoader(TensorDataset(x.repeat(3, 1), y.repeat(3)), len(x))
        follow("Mixed precision", device="cpu", model=model, ewc=ewc, loader=loader, optimizer=optimizer)
    assert_trained_as(model, partial(plain_loop, start, tasks, SGD), TOLERANCE["fp16"])


class CallsSuper(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def train(model, tasks, make_optimizers, way, with_closure=False):
    """As `plain_loop`, with the class EWC and one of its two ways."""
    model = copy.deepcopy(model)
    ewc = EWC(model, 100.0)

    def backward(x, y):
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        if way == "penalty":
            loss = loss + ewc.penalty()
        loss.backward()
        return loss

    for x, y in tasks:
        optimizers = make_optimizers(model)
        if way == "attach":
            for optimizer in optimizers:
                ewc.attach(optimizer)
        for _ in range(3):
            backward(x, y)
            for optimizer in optimizers:
                optimizer.step(partial(backward, x, y) if with_closure else None)
        ewc.consolidate(x)
    return model


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, CallsSuper])
def test_an_attached_optimizer_adds_the_penalty_once(kind, with_closure):
    model, tasks = two_tasks()
    SGD(model.parameters())  # once there is an SGD, torch runs the hooks in its step too
    optimizer = partial(kind, lr=0.02)
    found = train(model, tasks, lambda model: [optimizer(model.parameters())], "attach", with_closure)
    assert_trained_as(found, partial(plain_loop, model, tasks, optimizer), TOLERANCE["float32"])


def test_an_attached_line_search_sees_the_penalty():
    def optimizers(model):
        return [torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")]

    model, x, y = small_problem()
    found, expected = (train(model, [(x, y), (-x, y)], optimizers, way, True) for way in ("attach", "penalty"))
    torch.testing.assert_close(weights(found), weights(expected))


def test_attach_refuses_an_optimizer_of_other_parameters():
    model, _ = two_tasks()
    with pytest.raises(ValueError, match="none of the model's parameters"):
        EWC(model, 1.0).attach(SGD(copy.deepcopy(model).parameters()))
    with pytest.raises(TypeError, match="not a list"):
        EWC(model, 1.0).attach([SGD(model.parameters())])


@pytest.mark.parametrize("way", ["penalty", "attach"])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_stay_sparse(kind, way):
    """Task 2 has a token that task 1 had not, and leaves out one that it had."""
    model = Net(lambda m, x: m.head(m.table(x).flatten(1)), table=kind(5, 4, sparse=True), head=nn.Linear(4, 2))
    dense = copy.deepcopy(model)
    dense.table.sparse = False
    tasks = [(torch.tensor(ids)[:, None], torch.tensor(y)) for ids, y in [([0, 1, 2], [0, 1, 0]), ([1, 3], [0, 1])]]

    def optimizers(model):
        return [torch.optim.SparseAdam(model.table.parameters(), 0.02), torch.optim.Adam(model.head.parameters(), 0.02)]

    found = train(model, tasks, optimizers, way)
    assert_trained_as(found, partial(plain_loop, dense, tasks, partial(torch.optim.Adam, lr=0.02)), 0.01)


@pytest.mark.parametrize("tied", [False, True])
def test_an_unused_sparse_table_gets_the_layout_of_its_own_gradient(tied):
    model = Net(lambda m, x: m.head(m.table(x)), table=nn.Embedding(3, 2, sparse=True), head=nn.Linear(2, 3))
    if tied:
        model.head.weight = model.table.weight
    ewc = EWC(model, 2.0)
    ewc.consolidate(torch.tensor([0, 1]))
    model.table.weight.data += 0.5
    optimizer = SGD(model.parameters(), lr=0)
    ewc.attach(optimizer)
    optimizer.step()
    assert model.table.weight.grad.is_sparse != tied
    torch.testing.assert_close(model.table.weight.grad.to_dense(), ewc.anchors[0].fisher["table.weight"])


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback interface")
def test_distributed_data_parallel_with_two_processes(tmp_path):
    """One job for all the cases, since it takes seconds to start. Those that need no plain loop are in replicas.py."""
    model, tasks = two_tasks()
    torch.save((model, tasks, recipe("DistributedDataParallel")), tmp_path / "given.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run(sys.executable, ROOT / "tests/replicas.py", cwd=tmp_path, env=environment, timeout=300)
    found = torch.load(tmp_path / "trained.pt", weights_only=False)
    loop = partial(plain_loop, model, tasks, partial(SGD, lr=0.01))
    assert_trained_as(found, loop, TOLERANCE["float32"])
