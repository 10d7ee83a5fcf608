"""The cache that a team shares. Only `settings` is imported until a build lacks something."""
