"""The tasks that every project and every target has."""
