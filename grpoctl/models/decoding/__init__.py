"""Growing prefix trees on a cache, for sampling: by plain forward passes, or by one compiled step."""
