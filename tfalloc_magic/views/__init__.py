"""A snapshot as text, HTML and JSON."""
