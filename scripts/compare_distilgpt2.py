"""The usual code against SIGNS on a pretrained language model, scaled down: python scripts/compare_distilgpt2.py

It needs `transformers`, downloads distilgpt2 (350 MB), and takes about five minutes on one core.
The Fishers are computed on lesson 10's English text, and the model is then fine-tuned on the lesson's Python text.
If it is interrupted, the same command computes the Fishers again and goes on with the next fine-tuning.
"""

import copy

import torch
from sweep_characters import lessons_code, store, store_in_parts
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from ewc_nb import Signs, fisher_diagonal

NAME = "distilbert/distilgpt2"
TOKENS = 32  # in a text. The model predicts all but the first, so T is 31.
B = 8  # texts in a batch of the Fisher
FISHER_TEXTS = 64
TEST_TEXTS = 24
STEPS = 12
TRAINING_BATCH = 4
LEARNING_RATE = 3e-4
FACTOR = B * (TOKENS - 1) ** 2  # by which the usual code is expected to be too small
LAMBDAS = [10, 100, 1000]


def random_texts(tokenizer, text, count):
    """Cut the text into rows of TOKENS tokens, and choose `count` of them: (count, TOKENS)."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = tokens.unfold(0, TOKENS, TOKENS)
    return rows[torch.randperm(len(rows))[:count]]


def own_loss(model, batch):
    return model(**batch).loss


def loss_on_drawn_labels(model, batch):
    """The control. With labels drawn from the model, both assumptions behind the factor b T² hold exactly."""
    logits = model(batch["input_ids"]).logits[:, :-1].flatten(0, 1)  # (B T, classes)
    return cross_entropy(logits, Categorical(logits=logits.detach()).sample())


def usual_fisher(model, loader, loss_of):
    """The mean over the batches of the squared gradient of a loss that is a mean over the texts and tokens."""
    fisher = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for batch in loader:
        gradients = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
        for f, gradient in zip(fisher.values(), gradients, strict=True):
            f.addcmul_(gradient, gradient, value=1 / len(loader))
    return fisher


def fine_tune(pretrained, rows, fisher, lam):
    model = copy.deepcopy(pretrained)
    anchor = pretrained.state_dict()
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    for batch in rows.split(TRAINING_BATCH):
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        if lam:
            for name, weight in model.named_parameters():  # the penalty's gradient, λ F (θ − θ*)
                weight.grad.addcmul_(fisher[name], weight.detach() - anchor[name], value=lam)
        optimizer.step()
    return model


@torch.no_grad()
def test_losses(model, test_rows):
    return {language: model(input_ids=rows, labels=rows).loss.item() for language, rows in test_rows.items()}


def main():
    texts = lessons_code()["texts"]
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    pretrained = AutoModelForCausalLM.from_pretrained(NAME).eval()  # no dropout, in the fine-tuning either
    torch.manual_seed(0)
    english = random_texts(tokenizer, texts["English"]["train"], FISHER_TEXTS)
    python = random_texts(tokenizer, texts["Python"]["train"], STEPS * TRAINING_BATCH)
    test_rows = {language: random_texts(tokenizer, parts["test"], TEST_TEXTS) for language, parts in texts.items()}

    loader = DataLoader([{"input_ids": row, "labels": row} for row in english], batch_size=B)
    fishers = {
        "SIGNS": fisher_diagonal(pretrained, loader, Signs(B), seed=0),
        "usual code": usual_fisher(pretrained, loader, own_loss),
        "drawn labels": usual_fisher(pretrained, loader, loss_on_drawn_labels),
    }
    traces = [
        {"parameter": name} | {estimator: fisher[name].sum().item() for estimator, fisher in fishers.items()}
        for name in fishers["SIGNS"]
    ]
    store(traces, "distilgpt2-traces")

    def rows_of(run):
        estimator, lam = run
        model = pretrained if lam is None else fine_tune(pretrained, python, fishers.get(estimator), lam)
        return [{"estimator": estimator, "lam": lam, **test_losses(model, test_rows)}]

    runs = [("before Python", None), ("NO EWC", 0), ("usual code", LAMBDAS[1])]
    for lam in LAMBDAS:
        runs += [("SIGNS", lam), ("usual code", lam * FACTOR)]
    store_in_parts(rows_of, runs, "distilgpt2-losses")


if __name__ == "__main__":
    main()
