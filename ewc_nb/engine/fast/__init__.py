"""`fisher_diagonal`, and what makes it faster than the loops: layer rules, and the trials that choose them."""
