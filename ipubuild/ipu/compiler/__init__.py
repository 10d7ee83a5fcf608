"""Pure functions from a graph to tile programs. Nothing here knows of the store or of doit."""
