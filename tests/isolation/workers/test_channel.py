"""Messages and their descriptors, through a channel and through Slurm's tunnel."""

import os

import pytest

from tfalloc_magic.isolation.slurm.tunnel import Tunnel
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.channel import Channel, channel_pair
from tfalloc_magic.system.syscalls import new_fd

pytestmark = pytest.mark.core


@pytest.fixture(params=["channel", "tunnel"])
def ends(request, tmp_path):
    if request.param == "channel":
        near, far = channel_pair()
        yield near, (other := Channel(far))
        near.close(), other.close()
    else:
        read, write = os.pipe()
        os.write(write, b"a site's prolog\n@tfalloc cut short\n")
        yield Tunnel(read, write, tmp_path), Tunnel(read, write, tmp_path)
        os.close(read), os.close(write)


def file_with(data):
    os.write(fd := new_fd(), data)
    return fd


def test_messages_arrive_whole_and_in_order(ends, tmp_path):
    sender, receiver = ends
    flood = protocol.Printed("stdout", os.urandom(3 << 20))
    for message in (
        protocol.Values(Payload(b"first", [file_with(b"a"), file_with(b"b")])),
        flood,
        protocol.Values(Payload(b"second", [file_with(b"c")])),
    ):
        sender.post(message)
    received = []
    while len(received) < 3:
        sender.push(), receiver.pull()
        received += filter(None, [receiver.take()])
    assert received[1] == flood
    contents = [(m.payload.header, [os.pread(fd, 9, 0) for fd in m.fds]) for m in received[::2]]
    assert contents == [(b"first", [b"a", b"b"]), (b"second", [b"c"])]
    assert not list(tmp_path.iterdir())
    for message in received[::2]:
        message.payload.close()
