"""Runs a stage that missed: its folder, its process, its arguments and its results."""
