"""The checks of a target's delivered bytes: its lock, a second build, and a base."""
