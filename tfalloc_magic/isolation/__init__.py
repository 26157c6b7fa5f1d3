"""Runs cells and functions in disposable workers. It is an annex: the core never imports it."""
