"""The plumbing of `EWC`: finding parameters, other processes, optimizers, saved state and the methods sentence."""
