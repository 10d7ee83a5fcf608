"""Reads model rules as targets. It names stages' functions, and imports none."""
