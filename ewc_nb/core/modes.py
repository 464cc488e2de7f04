"""Train mode for a model with frozen parts, such as a pretrained backbone."""

from torch import nn

HELD_IN_EVAL = "_ewc_nb_held_in_eval"  # marks a layer, since scoring sets every layer's mode


def hold_in_eval_mode(model: nn.Module) -> None:
    """Remember the layers that are in eval mode while the whole model is not, so that `train_mode` leaves them so."""
    for layer in model.modules():
        if model.training and not layer.training:
            vars(layer)[HELD_IN_EVAL] = True


def train_mode(model: nn.Module) -> nn.Module:
    """`model.train()`, except for the layers that are held in eval mode, and for frozen running statistics.

    Those are frozen if they lie in a part that has parameters, of which none is trained.
    """
    model.train()
    for part in model.modules():
        trains = [p.requires_grad for p in part.parameters()]
        if trains and not any(trains):
            for layer in part.modules():
                if hasattr(layer, "running_mean"):
                    layer.eval()
        if vars(part).get(HELD_IN_EVAL):
            part.training = False
        if isinstance(part, nn.RNNBase) and not part.dropout:
            part.training = True  # that changes nothing, and cuDNN has no backward pass for it in eval mode
    return model
