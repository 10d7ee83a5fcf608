"""The `cache:*` tasks."""
