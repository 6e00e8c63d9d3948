"""Loading models and adapters, and computing log-probs."""

import importlib
import logging
import sys

logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # On import it asks for optional kernels.
try:
    importlib.import_module("bitsandbytes")
except Exception:  # Make a broken install look absent, since PEFT imports it if it is there.
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
