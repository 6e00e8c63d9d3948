"""The HTTP gateway through which an agent reaches a policy: one file for each dialect, over one internal request."""
