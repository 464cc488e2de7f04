"""Logits at many positions, such as tokens or pixels: which of the positions count."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ewc_nb.engine.calling import unwrapped
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.graphs import LINEAR, MOVING, PICKING, last_steps
from ewc_nb.engine.inputs import Chunk, Fields
from ewc_nb.engine.matching import LABEL_KEYS, arguments_of, stacked

VOID = 255  # segmentation's label for a pixel that has none. Any negative label, such as −100, means the same.
BEYOND_CHANCE = 6  # labels that repeat their token. A masked language model keeps one in ten as it is.
SAY_WHICH = "Pass unpack=lambda batch: (x, y), where y has the label of each position's logits, or -100 for none."


def named_tensors(chunk: Chunk) -> dict[Any, Tensor]:
    """The numbers among the inputs, by their field's name. Inputs that have no fields may be tokens."""
    named = chunk.x.by_key if isinstance(chunk.x, Fields) else {"input_ids": chunk.x}
    tensors = {key: stacked(field) for key, field in named.items()}
    return {key: t for key, t in tensors.items() if isinstance(t, Tensor)}


def positions_that_count(classifier: Classifier, chunk: Chunk, output: Tensor) -> Tensor:
    """Which positions count: True or False for each, of the model's whole output (examples, ..., classes).

    With `unpack`, the labels alone say it. Otherwise an attention_mask counts too, and anything unclear is refused.
    """
    y: Any = chunk.y
    explicit = classifier.unpack is not None and y is not None
    keep = torch.ones(output.shape[:-1], dtype=torch.bool, device=output.device)
    fields = {key: t.to(keep.device) if t.numel() <= keep.numel() else t for key, t in named_tensors(chunk).items()}
    if y is not None:
        y = at_positions(y, output, "the labels")
        keep = is_class(y, output.shape[-1])
    tokens = [t for key, t in fields.items() if t.ndim > 1 and not t.is_floating_point() and "mask" not in str(key)]
    ids = fields.get("input_ids", tokens[0] if tokens else None)
    if explicit:
        if classifier.generators and not classifier.has_decoder and repeats(y, keep, ids) >= BEYOND_CHANCE:
            refuse_shift()
        return keep
    decodes = classifier.has_decoder or "decoder_input_ids" in fields
    mask = "decoder_attention_mask" if decodes else "attention_mask"
    attended = at_positions(fields[mask], output, f"the {mask}") != 0 if mask in fields else torch.ones_like(keep)
    keep &= attended
    if decodes:
        return keep
    check_other_fields(classifier, fields, attended, labelled=y is not None)
    if classifier.generators and ids is not None and ids.shape[1] < keep.shape[1]:
        raise ValueError(f"The logits have more positions than the input, as with virtual tokens. {SAY_WHICH}")
    if y is None:
        return keep
    if classifier.generators:
        shifted = ids is not None and ids.shape == y.shape and bool((y[:, :-1] == ids[:, 1:])[keep[:, :-1]].all())
        if shifted and not repeats(y, keep, ids):
            return keep
        if classifier.forward is None and unwrapped(classifier.model) in classifier.generators:
            return F.pad(keep[:, 1:], (0, 1)) & attended  # its own loss pairs each position with the next one's label
        refuse_shift()
    if repeats(y, keep, ids) >= BEYOND_CHANCE and len(y[keep].unique()) > 1:
        refuse_shift()
    return keep


def repeats(y: Tensor, keep: Tensor, ids: Tensor | None) -> int:
    """The number of labels, if each is the input token at its own position. Otherwise 0."""
    same = ids is not None and ids.shape == y.shape and bool((y == ids)[keep].all())
    return int(keep.sum()) if same else 0


def refuse_shift() -> None:
    raise ValueError(
        "These may be a causal language model's labels, where each position's logits belong to the next label. "
        f"{SAY_WHICH} For such a model, y is F.pad(batch['labels'][:, 1:], (0, 1), value=-100)."
    )


def at_positions(values: Any, output: Tensor, what: str) -> Tensor:
    """The labels or the mask on the output's device, if they have an entry for each position."""
    if not isinstance(values, Tensor) or values.shape != output.shape[:-1]:
        raise ValueError(
            f"The logits have the shape {tuple(output.shape)}, so with the classes last {what} must have the shape "
            f"{tuple(output.shape[:-1])}, not {tuple(getattr(values, 'shape', ()))}. {SAY_WHICH} "
            "If the model unpacks a packed sequence, it must pad that to its input's length, with total_length=."
        )
    return values.to(output.device)


def is_class(y: Tensor, classes: int) -> Tensor:
    """True where a label is a class, and False where it says that there is none."""
    labels = y.long()
    valid = (labels >= 0) & (labels < classes)
    strays = y[(labels != y) | ~(valid | (labels < 0) | (labels == VOID))]
    if len(strays):
        raise ValueError(
            f"The label {strays[0].item()} is none of the {classes} classes, which count from 0, and neither "
            f"negative nor {VOID}, which mark a position without a label. {SAY_WHICH}"
        )
    return valid


def check_class_axis(classifier: Classifier, chunk: Chunk, output: Tensor) -> None:
    """The last layer must show that the classes come last, or the shape of the labels, a mask or the tokens."""
    explicit = classifier.unpack is not None and chunk.y is not None
    by_position = [chunk.y, *(t for t in named_tensors(chunk).values() if not t.is_floating_point())]
    *steps, last = last_steps(output)
    if any(step in PICKING for step in steps):
        last = "unknown"  # the layer's axes are no longer the output's
    moves = any(step in MOVING for step in steps)
    channels = last.startswith(("Convolution", "Upsample")) or last.endswith("BatchNorm")  # which are on axis 1
    shapes_fit = any(isinstance(t, Tensor) and t.shape == output.shape[:-1] for t in by_position)
    square = output.shape[1:-1] == output.shape[2:]  # then the same shapes would fit with the classes first
    by_layer = moves if channels else last in LINEAR and not moves
    by_shapes = shapes_fit and not channels and (explicit or not square)
    if not by_layer and not by_shapes:
        raise ValueError(
            f"The logits have the shape {tuple(output.shape)}, and the classes must come last. If they come before the "
            f"positions, pass forward=lambda model, x: model(x).movedim(1, -1). If they are last already: {SAY_WHICH}"
        )


def check_other_fields(classifier: Classifier, fields: dict[Any, Tensor], attended: Tensor, labelled: bool) -> None:
    """Raise for packed rows, and for a field that may be labels, a mask or lengths under a name that we do not know."""
    names = [] if classifier.forward else arguments_of(classifier.model).names
    used = [key for key in fields if key in names] or list(fields)
    main = max(used, key=lambda key: fields[key].is_floating_point(), default=None)
    known = ["attention_mask", *(LABEL_KEYS if labelled else ())]  # an object still has its labels
    for key, t in fields.items():
        if "len" in str(key) and t.ndim == 1 and not labelled and "attention_mask" not in fields:
            raise ValueError(f"The field {key!r} may say where the padding starts. {SAY_WHICH}")
        if key in known or t.shape not in (attended.shape, attended[:, None].shape):
            continue
        if key in ("position_ids", "seq_idx"):
            steps = t.reshape(attended.shape).diff()
            starts = steps < 0 if key == "position_ids" else steps > 0
            if (starts & attended[:, 1:] & attended[:, :-1]).any():
                raise ValueError(
                    f"The field {key!r} shows that a row holds several examples. Use a collate_fn that pads. "
                    f"To count each row as one example: {SAY_WHICH}"
                )
            continue
        is_input = str(key).endswith("_ids") or (key in used if labelled else key == main)
        if "mask" in str(key) or t.dtype == torch.bool or not is_input:
            raise ValueError(f"The field {key!r} may say which positions count. {SAY_WHICH}")
