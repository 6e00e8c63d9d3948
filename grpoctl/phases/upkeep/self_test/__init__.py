"""`doctor --self-test`: the fast paths, training, recovery and resuming, tried on this machine with random weights."""
