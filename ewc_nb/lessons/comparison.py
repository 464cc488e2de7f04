"""How two Fishers of one model differ, in numbers.

Nothing here needs the model. Tensors are read a piece at a time, so that a large Fisher is never copied, and in
float64, so that the sums of a half-precision one do not overflow.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

Fisher = Mapping[str, Tensor]

PIECE = 2**16  # entries at a time, which fit into the processor's cache
MOST_POINTS = 10_000  # in a scatter plot
MOST_TILES = 160  # along each side of a heat map
ROUNDING = 1e-3  # two shares that differ by less than this fraction count as equal


def on_cpu(values: Tensor) -> Tensor:
    return values.detach().cpu().double()


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    return map(on_cpu, tensor.detach().reshape(-1).split(PIECE))


def trace_of(tensor: Tensor) -> float:
    return sum(piece.sum().item() for piece in pieces(tensor))


def check_entries(label: str, fisher: Any) -> None:
    """Raise unless this is a dict of tensors that could be a Fisher's diagonal."""
    if not isinstance(fisher, Mapping):
        raise TypeError(f"{label} must be a dict from parameter names to tensors, not a {type(fisher).__name__}.")
    largest = 0.0
    for name, tensor in fisher.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"{label} must map parameter names to tensors, but {name!r} is a {type(tensor).__name__}.")
        if tensor.layout != torch.strided:
            raise TypeError(f"In {label}, {name} is sparse. Call to_dense() on it.")
        if tensor.numel() == 0:
            continue
        low, high = (extreme.item() for extreme in tensor.aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(f"In {label}, {name} holds NaN or infinity.")
        if low < 0:
            raise ValueError(f"In {label}, {name} has a negative entry, {low:.3g}. A Fisher's entries are squares.")
        largest = max(largest, high)
    if largest == 0:
        raise ValueError(f"{label} has no entry above zero, so it has no shape to compare.")


def check_fishers(fishers: Mapping[str, Any]) -> None:
    """Raise unless these are Fishers of the same parameters."""
    for label, fisher in fishers.items():
        check_entries(label, fisher)
    (first_label, first), *others = fishers.items()
    for label, fisher in others:
        only_in = {
            first_label: [name for name in first if name not in fisher],
            label: [name for name in fisher if name not in first],
        }
        found = [f"{len(names)} only in {owner}, such as {names[0]!r}" for owner, names in only_in.items() if names]
        if found:
            raise ValueError(
                f"The Fishers have different parameter names: {'; '.join(found)}. "
                "Rename the keys, or keep only those that both have."
            )
        for name, tensor in first.items():
            if tensor.shape != fisher[name].shape:
                raise ValueError(
                    f"{name} has the shape {tuple(tensor.shape)} in {first_label}, "
                    f"but {tuple(fisher[name].shape)} in {label}."
                )


# The whole model


def traces_of(fisher: Fisher) -> pd.Series:
    """Each tensor's trace, by name."""
    return pd.Series({name: trace_of(tensor) for name, tensor in fisher.items()}, dtype=float)


@dataclass(frozen=True)
class Comparison:
    """The Fishers a and b, tensor by tensor.

    `layers` has the columns of `compare_layers`, and two more. `share_b` is the tensor's share of b's trace. `part` is
    what its entries add to the whole model's difference in shape.
    """

    layers: pd.DataFrame
    trace_ratio: float

    @property
    def shape_difference(self) -> float:
        return float(self.layers["part"].sum())

    @property
    def within_tensors(self) -> float:
        """The difference in shape that is left when each tensor of b is scaled to the trace that it has in a."""
        return float((self.layers["share"] * self.layers["shape_difference"].fillna(1)).sum())

    def causes(self, count: int = 5) -> pd.DataFrame:
        """The rows of the tensors that add most to the difference in shape."""
        return self.layers[self.layers["part"] > 1e-6].nlargest(count, "part")


def compare(a: Fisher, b: Fisher, traces_a: pd.Series, traces_b: pd.Series) -> Comparison:
    """Compare two Fishers that have passed `check_fishers`, given their `traces_of`."""
    traces_b = traces_b[traces_a.index]
    whole_ratio = traces_a.sum() / traces_b.sum()
    ratios = traces_a / traces_b
    rows = {}
    for name in a:
        both_have_a_shape = traces_a[name] > 0 and traces_b[name] > 0
        own_ratio = ratios[name] if both_have_a_shape else math.nan
        inside = 0.0
        in_whole = 0.0
        for x, y in zip(pieces(a[name]), pieces(b[name]), strict=True):
            # Σ |x / Σx − y / Σy| = Σ |x − ratio · y| / Σx
            inside += x.sub(y, alpha=own_ratio).abs_().sum().item()
            in_whole += x.sub(y, alpha=whole_ratio).abs_().sum().item()
        rows[name] = {
            "share": traces_a[name] / traces_a.sum(),
            "trace_ratio": ratios[name],
            "shape_difference": inside / traces_a[name] / 2 if both_have_a_shape else math.nan,
            "share_b": traces_b[name] / traces_b.sum(),
            "part": in_whole / traces_a.sum() / 2,
        }
    return Comparison(pd.DataFrame.from_dict(rows, orient="index").rename_axis("parameter"), float(whole_ratio))


def compare_layers(a: Fisher, b: Fisher) -> pd.DataFrame:
    """Where two Fishers of one model differ: a table with a row for each parameter tensor, by name.

    a, b: dicts from the same parameter names to tensors, as `fisher_diagonal` returns them.

    The columns are:
    share: the tensor's share of a's trace.
    trace_ratio: the tensor's trace in a, over its trace in b. It is NaN if both are zero.
    shape_difference: ½ Σ |s − t|, where s and t are the tensor's entries in a and in b, each scaled to sum to 1.
        It is 0 if they differ by a factor only, 1 if they have no entry above zero in common, and NaN if one is zero.
    """
    check_fishers({"the first Fisher": a, "the second Fisher": b})
    return compare(a, b, traces_of(a), traces_of(b)).layers[["share", "trace_ratio", "shape_difference"]]


# Inside a tensor


def sample_pairs(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The entries of these pairs of tensors, as two vectors. Of too many, a fixed random choice of MOST_POINTS."""
    pairs = list(pairs)
    total = sum(x.numel() for x, _ in pairs)
    chosen = np.random.default_rng(0).choice(total, min(total, MOST_POINTS), replace=False)
    xs = []
    ys = []
    start = 0
    for x, y in pairs:
        places = torch.from_numpy(chosen[(start <= chosen) & (chosen < start + x.numel())] - start)
        xs.append(on_cpu(x.take(places.to(x.device))))
        ys.append(on_cpu(y.take(places.to(y.device))))
        start += x.numel()
    return torch.cat(xs), torch.cat(ys)


@dataclass(frozen=True)
class Entry:
    """One weight, and its share of its tensor's trace in two Fishers."""

    index: tuple[int, ...]
    share_a: float
    share_b: float


def largest_differences(x: Tensor, y: Tensor, trace_x: float, trace_y: float, count: int = 5) -> list[Entry]:
    """The entries whose shares of x and of y differ most. In a tensor of zeros, every share is zero."""
    trace_x = trace_x or 1.0
    trace_y = trace_y or 1.0
    best: list[tuple[float, int, float, float]] = []  # the gap, the place, and the two shares
    for number, (piece_x, piece_y) in enumerate(zip(pieces(x), pieces(y), strict=True)):
        gaps = piece_x.sub(piece_y, alpha=trace_x / trace_y).abs_()
        to_beat = best[-1][0] if len(best) == count else 0.0
        if len(gaps) == 0 or gaps.max() <= to_beat:
            continue
        gaps[gaps <= ROUNDING * piece_x] = 0
        for i in gaps.topk(min(count, len(gaps))).indices.tolist():
            if gaps[i] > 0:
                shares = piece_x[i].item() / trace_x, piece_y[i].item() / trace_y
                best.append((gaps[i].item(), number * PIECE + i, *shares))
        best = sorted(best, reverse=True)[:count]
    return [
        Entry(tuple(int(i) for i in np.unravel_index(place, x.shape)), share_x, share_y)
        for _, place, share_x, share_y in best
    ]


@dataclass(frozen=True)
class HeatMap:
    """A tensor as a matrix of tiles. Its first axis runs down and its second across. Axes of length 1 do not count.

    Any further axes, such as a convolution's kernel, lie side by side within each index of the second, if they fit.
    """

    tiles: Tensor  # each is the mean of the entries that it covers
    axes: list[int]  # which of the tensor's axes are longer than 1
    size: tuple[int, int]  # the lengths of the first two of those
    step: tuple[int, int]  # how many of their indices a tile covers
    entries_in_a_tile: int


def heat_map(tensor: Tensor) -> HeatMap:
    axes = [axis for axis, length in enumerate(tensor.shape) if length > 1]
    rows, columns, *rest = [tensor.shape[axis] for axis in axes] + [1] * max(0, 2 - len(axes))
    depth = math.prod(rest)
    cube = tensor.detach().reshape(rows, columns, depth)
    down = math.ceil(rows / MOST_TILES)
    across = math.ceil(columns / MOST_TILES)
    blocks = cube.split(down)
    # Made in advance: small results kept between the large, freed blocks would stop their memory from being reused.
    tiles = torch.empty(len(blocks), columns, depth, dtype=torch.float64, device="cpu")
    for row, block in enumerate(blocks):
        tiles[row] = on_cpu(block).mean(0)
    if columns * depth <= MOST_TILES:
        return HeatMap(tiles.flatten(1), axes, (rows, columns), (down, 1), down)
    tiles = torch.stack([block.mean((1, 2)) for block in tiles.split(across, dim=1)], dim=1)
    return HeatMap(tiles, axes, (rows, columns), (down, across), down * across * depth)
