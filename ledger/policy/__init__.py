"""Command text becomes stages, and stages become a verdict."""
