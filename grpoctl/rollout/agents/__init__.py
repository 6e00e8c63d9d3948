"""Playing episodes with the agent that a user already has, which reaches the policy through the gateway."""
