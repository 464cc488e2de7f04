"""The paper's experiment: data, networks, training, λ sweeps and their results."""
