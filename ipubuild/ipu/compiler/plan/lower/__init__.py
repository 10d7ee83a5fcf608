"""The pass from a graph to a mid program. `walk.py` is its entry."""
