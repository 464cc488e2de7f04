"""Data in, matplotlib Figure out. Nothing here uses pyplot's global state."""
