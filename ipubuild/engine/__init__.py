"""Stages, their keys, and the choice to keep, restore or run. It knows nothing of IPUs or of doit."""
