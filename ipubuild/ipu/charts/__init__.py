"""The compiler's parts of the HTML report."""
