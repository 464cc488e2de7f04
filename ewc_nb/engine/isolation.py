"""Leave no trace: borrow the global random state, torch's settings or a model, and give it back whatever happens."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from ewc_nb.core.seeds import derive_seed
from ewc_nb.engine.calling import WRAPPERS

GLOBAL_RANDOM_STATE = threading.RLock()


# The random state


def seed_accelerators(undo: ExitStack, seed: int) -> None:
    """Seed the accelerators. One that has not started is not started here: torch keeps the seed until it does."""
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            for index in range(backend.device_count()):
                undo.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        else:  # it has drawn nothing, so its state is the seed that torch.manual_seed gives every device
            undo.callback(backend.manual_seed_all, torch.initial_seed())
        backend.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        torch.mps.manual_seed(seed)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the global generators for a while. Loaders, augmentations and users' functions draw from them."""
    with ExitStack() as stack:
        if seed is not None:
            seed = derive_seed(seed, "global")
            stack.enter_context(GLOBAL_RANDOM_STATE)
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            seed_accelerators(stack, seed)
            torch.default_generator.manual_seed(seed)
            stack.callback(random.setstate, random.getstate())
            random.seed(seed)
            numpy = sys.modules.get("numpy")
            if numpy is not None:
                stack.callback(numpy.random.set_state, numpy.random.get_state())
                numpy.random.seed(seed)
        yield


# torch's settings, which hold for the whole process


class SharedSetting:
    """A context manager for calls that may overlap. The first to enter makes the change, and the last undoes it.

    change: makes the change, and puts what undoes it on the ExitStack that it is given.
    """

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self.change = change
        self.lock = threading.Lock()
        self.undo = ExitStack()
        self.users = 0

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                with ExitStack() as undo:
                    self.change(undo)
                    self.undo = undo.pop_all()
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.undo.close()


def override(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute, and put what sets it back on `undo`."""
    before = getattr(owner, name)
    if before != value:
        undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)


def restore_precision(operator: Any, precision: str) -> None:
    """An operator that only followed its backend's precision goes on following it."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


@SharedSetting
def full_precision(undo: ExitStack) -> None:
    """Full float32. TF32 keeps three digits, so the fast paths would disagree with the loop.

    torch has an older and a newer interface for this. Reading the older raises once the two disagree, so both are set.
    """
    backends: Any = torch.backends
    operators = []
    if hasattr(backends, "fp32_precision"):  # the newer, from torch 2.9
        operators = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        if torch.cuda.is_available():
            operators += [backends.cudnn.conv, backends.cudnn.rnn]
    for operator in operators:
        undo.callback(restore_precision, operator, operator.fp32_precision)

    # A RuntimeError means that the user has set only the newer interface.
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
        if matmul_precision != "highest":
            undo.callback(torch.set_float32_matmul_precision, matmul_precision)
            torch.set_float32_matmul_precision("highest")
    if torch.cuda.is_available():
        with suppress(RuntimeError):
            override(undo, backends.cudnn, "allow_tf32", False)

    for operator in operators:
        operator.fp32_precision = "ieee"


@SharedSetting
def without_cudnn(undo: ExitStack) -> None:
    override(undo, torch.backends.cudnn, "enabled", False)


@SharedSetting
def without_compiling(undo: ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))


# The model


@contextmanager
def differentiable(device: torch.device) -> Iterator[None]:
    """Gradients at the model's own precision, whatever the caller has switched on."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


def is_recurrent(model: nn.Module) -> bool:
    """Whether it holds an RNN, a GRU or an LSTM. A scripted, traced or exported one keeps only its weights' names."""
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        return True
    return any("weight_hh_l0" in name for name, _ in model.named_parameters())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode at full precision, and afterwards every submodule's mode, attributes and buffers as they were."""
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.track_running_stats:
            raise ValueError(
                f"The layer {name or type(module).__name__!r} is a BatchNorm without running statistics. It mixes "
                "the examples of a batch even in eval mode, so an example has no gradient of its own."
            )
    modules = [(module, module.training, dict(vars(module))) for module in model.modules()]
    buffers = [(module, name, b) for module in model.modules() for name, b in module._buffers.items()]
    # An embedding with max_norm rescales its own weights as it runs.
    changeable = [*model.buffers(), *(m.weight for m in model.modules() if getattr(m, "max_norm", None))]
    values = [(t, t.detach().clone()) for t in changeable if isinstance(t, torch.Tensor)]
    with ExitStack() as stack:
        stack.enter_context(full_precision)
        if is_recurrent(model) and any(p.is_cuda for p in model.parameters()):
            stack.enter_context(without_cudnn)  # cuDNN has no backward pass for such layers in eval mode
        if "torch._dynamo" in sys.modules:  # a compiled model would be traced again for each shape and path
            stack.enter_context(without_compiling)
        try:
            for module in model.modules():
                if isinstance(module, WRAPPERS):
                    vars(module)["forward"] = module.module  # no copies on other devices, and no waiting for ranks
                module.training = False  # not eval(), which models override to merge weights or keep dropout
            yield
        finally:
            for module, training, attributes in modules:
                module.training = training
                for added in vars(module).keys() - attributes.keys():
                    del vars(module)[added]
                vars(module).update(attributes)
            for module, name, buffer in buffers:
                module._buffers[name] = buffer
            for tensor, value in values:
                if tensor.shape != value.shape or not torch.equal(tensor, value):
                    tensor.data = value
