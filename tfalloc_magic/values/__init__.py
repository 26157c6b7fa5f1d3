"""Carrying values between a kernel and its workers."""
