"""Shows who holds GPU memory: as HTML, in a terminal, and through the server."""
