"""Controls around the plots, and the training that they start."""
