"""Settles stages: finds each one's result in a cache, or has it run, and delivers the outputs."""
