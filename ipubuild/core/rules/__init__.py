"""Reads a project's `rules/T.toml` files as targets. It names stages' functions, and imports none."""
