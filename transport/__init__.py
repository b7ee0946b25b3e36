"""How hosts and browsers reach the engine."""
