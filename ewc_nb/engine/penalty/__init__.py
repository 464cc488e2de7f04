"""`EWC` and its plumbing: parameters, optimizers, the guard, other processes, saved state and the methods sentence."""
