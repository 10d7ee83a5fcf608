"""The plan stage: from a graph and a recipe to a mid program."""
