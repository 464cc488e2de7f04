"""EXACT and SIGNS on models as people write them, and the penalty's cost: python benchmarks/real_models.py [PART ...]

The parts are exact, signs and step. Weights are random. A gradient pass is timed in turn with ours.
"""

import copy
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18
from transformers import DistilBertConfig, DistilBertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from ewc_nb import EWC, Exact, Signs, fisher_diagonal
from ewc_nb.engine.inputs import count_rows, take
from ewc_nb.engine.matching import logits_of
from ewc_nb.experiments.models import mlp
from timing import fastest, header, report


class ByMatmul(nn.Linear):
    def forward(self, x):
        return x.matmul(self.weight.t()) + self.bias


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.embedding, self.encoder = nn.Embedding(2000, 256), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(256, 2)

    def forward(self, input_ids, attention_mask):
        return self.head(self.encoder(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)[:, 0])


WAYS = "none", "penalty()", "attach"


def texts(count, length=64):
    mask = torch.arange(length) < torch.randint(length // 4, length + 1, (count, 1))
    return {"input_ids": torch.randint(1, 2000, (count, length)) * mask, "attention_mask": mask.long()}


def distilbert(classes):
    sizes = {"vocab_size": 2000, "dim": 256, "hidden_dim": 1024, "n_layers": 2, "n_heads": 4}
    return DistilBertForSequenceClassification(DistilBertConfig(num_labels=classes, **sizes))


def gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_embd=256, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0))


def gradient_pass(model, x, size):
    for start in range(0, count_rows(x), size):
        logits = logits_of(model, take(x, slice(start, start + size))).flatten(0, -2)
        model.zero_grad()
        F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long)).backward()


def passes(model, x, estimator, sizes):
    """The estimator's time over a gradient pass's, for each batch size of that pass."""
    others = {size: partial(gradient_pass, model.eval(), x, size) for size in sizes}
    times = fastest({"ours": partial(fisher_diagonal, model, x, estimator), **others}, repeats=2)
    return [times["ours"] / times[size] for size in sizes]


def exact():
    print("EXACT with two classes, in gradient passes at their best batch size")
    written_out = nn.Sequential(ByMatmul(784, 400), nn.ReLU(), ByMatmul(400, 400), nn.ReLU(), ByMatmul(400, 2))
    for name, model, x, sizes in (
        ("the MLP by matmul", written_out, torch.rand(12_000, 784), (1000, 4000)),
        ("DistilBERT, padded", distilbert(2), texts(256), (16, 64)),
        ("TransformerEncoder, padded", Encoder(), texts(256), (16, 64)),
    ):
        report(name, max(passes(model, x, Exact(), sizes)), at_most=2)


def error(model, x, classes=None):
    """The summed absolute difference from EXACT, over EXACT's trace."""
    truth, found = (fisher_diagonal(model, x, e, classes=classes, seed=0) for e in (Exact(), Signs()))
    return float(sum((found[name] - f).abs().sum() for name, f in truth.items()) / sum(f.sum() for f in truth.values()))


def signs():
    print("SIGNS (b=32), in gradient passes")
    for name, model, x, large, classes in (
        ("the MLP, 10 classes", mlp(784, 400, 400, 10), torch.rand(12_000, 784), 1000, None),
        ("ResNet-18, 1,000 classes", resnet18(), torch.rand(256, 3, 64, 64), 64, range(4)),
        ("DistilBERT, 4 classes", distilbert(4), texts(256), 16, None),
        ("GPT-2, every token", gpt2(), texts(256), 16, ()),
    ):
        same, other = passes(model, x, Signs(), (32, large))
        report(f"{name}, against batches of 32", same, at_most=1.3)
        report("  against the better batch size", max(same, other))
        if classes != ():  # EXACT takes no tokens, and 1,000 classes would take it an hour
            over = f", over {len(classes)} of the classes" if classes else ""
            report(f"  its error on {count_rows(x):,} examples{over}", error(model, x, classes), unit="")


def prepared(model, x, way):
    """Each way has a model of its own, so that the steps without a penalty have no EWC object to watch them."""
    optimizer = torch.optim.Adam(model.parameters())
    ewc = EWC(model, 1.0)
    if way != "none":
        ewc.consolidate(x)
    if way == "attach":
        ewc.attach(optimizer)
    return ewc, optimizer


def steps(ewc, optimizer, x, way):
    for _ in range(20):
        loss = logits_of(ewc.model, x).logsumexp(1).mean()
        optimizer.zero_grad()
        (loss + ewc.penalty() if way == "penalty()" else loss).backward()
        optimizer.step()


def step():
    print("A step of Adam, against one without a penalty")
    for name, model, x in (
        ("the MLP", mlp(784, 400, 400, 10), torch.rand(128, 784)),
        ("DistilBERT", distilbert(2), texts(8)),
    ):
        loops = {way: partial(steps, *prepared(copy.deepcopy(model), x, way), x, way) for way in WAYS}
        times = fastest(loops)
        for way in WAYS[1:]:
            report(f"{name}, {way}", times[way] / times["none"])


if __name__ == "__main__":
    torch.manual_seed(0)
    header()
    for part in sys.argv[1:] or ("exact", "signs", "step"):
        globals()[part]()
