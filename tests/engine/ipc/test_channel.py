import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import Abort


@pytest.fixture
def ends():
    ends = Channel.pair()
    yield ends
    for end in ends:
        end.close()


def test_sending_never_waits_for_a_reader_and_keeps_the_order(ends):
    messages = [os.urandom(5_000_000), *(Abort([n]) for n in range(20_000))]
    for message in messages:
        for end in ends:
            end.send(message)
    for end in ends:
        assert [end.receive() for _ in messages] == messages
        assert not end.poll()


def test_threads_may_send_at_once(ends):
    with ThreadPoolExecutor(4) as pool:
        pool.map(ends[0].send, [bytes([n]) * 100_000 for n in range(64)])
        received = [ends[1].receive() for _ in range(64)]
    assert sorted(received) == [bytes([n]) * 100_000 for n in range(64)]


def test_half_a_message_is_not_ready_and_never_arrives(ends):
    ends[0].socket.sendall((9).to_bytes(8) + b"half")
    assert not ends[1].poll(0.01)
    ends[0].close()
    assert ends[1].poll()
    with pytest.raises(EOFError):
        ends[1].receive()


def test_what_was_sent_before_closing_arrives(ends):
    ends[0].send("last")
    ends[0].close()
    assert ends[1].receive() == "last"
    ends[1].send("to no one")
    with pytest.raises(EOFError):
        ends[1].receive()


@pytest.mark.parametrize("closed", [0, 1])
def test_closing_either_end_wakes_a_receiver(ends, closed):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ends[0].receive)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        ends[closed].close()
        assert isinstance(waiting.exception(), EOFError)


def test_a_message_past_the_limit_ends_the_channel():
    one, other = socket.socketpair()
    with one, other:
        Channel(one).send(bytes(100))
        with pytest.raises(EOFError):
            Channel(other, max_message_bytes=50).receive()
