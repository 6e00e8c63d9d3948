"""What a GPU needs and a CPU does not: a watch on its memory, the right kernels, and a host that never waits for it."""
