"""Printing to a terminal and reading from one."""
