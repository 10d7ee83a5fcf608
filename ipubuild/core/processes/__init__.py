"""Starts processes so that none outlives its work or its build."""
