"""The second build that a check compares with: a varied copy of the project, or a revision."""
