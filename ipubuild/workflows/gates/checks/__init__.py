"""Each check builds a target, and compares it with a lock, a second build or a base."""
