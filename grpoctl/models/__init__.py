"""Loading models and adapters, and computing log-probs."""
