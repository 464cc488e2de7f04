"""One seed decides a whole run. Each purpose gets its own random numbers, so that none depends on another's draws."""

import random

import torch


def derive_seed(seed: int, *purpose: object) -> int:
    """An unrelated seed for each purpose, such as ("batches", 3)."""
    return random.Random("/".join(map(str, (seed, *purpose)))).getrandbits(32)


def generator_for(seed: int, *purpose: object) -> torch.Generator:
    """A generator on the CPU for this purpose alone."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))
