"""Disposable workers: how they are launched, what runs in them, and the relay to them."""
