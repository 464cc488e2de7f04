"""The checks of the exercises, and the small problems that they use."""
