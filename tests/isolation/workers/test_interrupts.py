"""Interrupts in a step that they may abandon."""

import os
import signal

import pytest

from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.system import syscalls
from tfalloc_magic.system.syscalls import new_fd


def test_an_interrupt_does_not_leak_the_file_that_is_being_opened(monkeypatch):
    create = syscalls.memfd_create

    def interrupted(name):
        fd = create(name)
        signal.raise_signal(signal.SIGINT)
        return fd

    monkeypatch.setattr(syscalls, "memfd_create", interrupted)
    with Interrupts().counting() as interrupts, interrupts.raising():
        os.close(new_fd())
        assert interrupts.requested
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
