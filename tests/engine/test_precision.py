"""torch's process-wide settings: what a Fisher is computed under, and that they come back."""

import os
import sys
import threading
from unittest.mock import Mock

import pytest
import torch

from ewc_nb import fisher_diagonal
from ewc_nb.engine.isolation import evaluating, seeded, without_cudnn
from helpers import ROOT, Net, run

SETTINGS = [
    "pass",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]
NEWER = [f"backends.{op}.fp32_precision" for op in ("cuda.matmul", "mkldnn.matmul", "cudnn.conv", "cudnn.rnn")]
OLDER = ["backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"]
NAMES = {"torch": torch, "backends": torch.backends}


def read_all():
    found = {}
    for expression in NEWER + OLDER:
        try:
            found[expression] = eval(expression, NAMES)
        except RuntimeError:
            found[expression] = "raises"
    return found


def check_setting(setting, has_cuda):
    exec(setting, NAMES)
    torch.cuda.is_available = lambda: has_cuda
    before = read_all()
    with evaluating(torch.nn.Linear(2, 2)):
        during = read_all()
    assert {during[name] for name in (NEWER if has_cuda else NEWER[:2])} == {"ieee"}, during
    assert all(during[name] != "raises" for name in OLDER if before[name] != "raises"), (before, during)
    assert read_all() == before, (before, read_all())


def check_each_in_a_fork():
    """The settings cannot all be reset, so each case needs a process of its own."""
    for setting in SETTINGS:
        for has_cuda in (False, True):
            if os.fork() == 0:
                check_setting(setting, has_cuda)
                os._exit(0)
            assert os.wait()[1] == 0, (setting, has_cuda)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has one interface only")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_the_fisher_is_in_full_float32_and_every_setting_stays_readable_and_comes_back():
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests", ROOT / "tests/engine"]))
    code = "import test_precision; test_precision.check_each_in_a_fork()"
    run(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": path})


@pytest.mark.parametrize("has_cuda", [False, True])
def test_a_model_may_set_cudnns_flags_itself(has_cuda, monkeypatch):
    def forward(model, x):
        with torch.backends.cudnn.flags(enabled=False):
            return model.layer(x)

    layer, x = torch.nn.Linear(2, 2), torch.ones(4, 2)
    expected = fisher_diagonal(layer, x)["bias"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    torch.testing.assert_close(fisher_diagonal(Net(forward, layer=layer), x)["layer.bias"], expected)


def test_calls_that_overlap_leave_compiling_and_cudnn_on():
    from torch._dynamo import eval_frame

    def state():
        return eval_frame._stance.stance, torch.backends.cudnn.enabled

    entered, may_leave = threading.Event(), threading.Event()

    def first_in_first_out():
        with evaluating(torch.nn.Linear(2, 2)), without_cudnn:
            entered.set()
            may_leave.wait(30)

    other = threading.Thread(target=first_in_first_out)
    other.start()
    entered.wait(30)
    with evaluating(torch.nn.Linear(2, 2)), without_cudnn:
        may_leave.set()
        other.join()
        assert state() == ("force_eager", False)
    assert state() == ("default", True)


def test_mps_is_seeded_and_gets_its_state_back(monkeypatch):
    """With a mock. tests/devices draws from a real device."""
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "mps", mps := Mock())
    with seeded(3):
        mps.manual_seed.assert_called_once_with(torch.initial_seed())
        mps.set_rng_state.assert_not_called()
    mps.set_rng_state.assert_called_once_with(mps.get_rng_state.return_value)
