"""Checks that a build gives the bytes that it should: see docs/gates.md."""
