"""From token ids to sampled tokens, in this process or on a server."""
