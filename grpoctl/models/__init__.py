"""Loading models and adapters, and computing log-probs."""

from ..core.errors import hide_if_broken

hide_if_broken("bitsandbytes")  # Before PEFT looks for it.
