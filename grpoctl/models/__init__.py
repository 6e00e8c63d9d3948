"""Loading models and adapters, and computing log-probs."""

import logging

from ..core.errors import hide_if_broken

logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # On import it asks for optional kernels.
hide_if_broken("bitsandbytes")  # Before PEFT looks for it.
