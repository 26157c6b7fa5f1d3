"""Shows who holds GPU memory.

`view_model` arranges a snapshot for display, in the words of `wording`. Three renderers build on
that view: `html` for the widget and the static view, `terminal` for `tfalloc status`, and
`server.sidebar` for the sidebar, whose TypeScript only draws. `questions` lets the server ask a
kernel what a button would cost.
"""
