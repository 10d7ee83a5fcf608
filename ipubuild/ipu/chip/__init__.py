"""The IPU21: its limits, number formats, kernel interface and cycle formulas."""
