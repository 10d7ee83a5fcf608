"""The .ipupkg format."""
