"""Protecting a file again that was replaced under a running sandbox."""
