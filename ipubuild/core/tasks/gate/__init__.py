"""`gate`: every check of every target, and the reports of them."""
