"""Transfers the state that is in no variable, such as seeds and options."""
