"""Shows who holds GPU memory.

`view_model` arranges a snapshot for display, in the words of `wording`. Three renderers build on
it: `html` for the widget and the static view, `text` for terminals, and `server.sidebar` for the
sidebar, whose TypeScript only draws what it is sent.
"""
