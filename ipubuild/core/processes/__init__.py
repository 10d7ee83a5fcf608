"""Starts processes so that none outlives its work or its build. It imports only Python's own modules."""
