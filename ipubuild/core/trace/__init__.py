"""Sees what a stage's processes look at, by stopping each of their system calls on a path or a server."""
