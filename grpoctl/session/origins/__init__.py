"""What a run starts from and depends on, and whether two runs agree in that."""
