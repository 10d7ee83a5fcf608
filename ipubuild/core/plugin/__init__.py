"""Turns targets into doit tasks. The only code that imports doit."""
