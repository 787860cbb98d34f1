import socket

import pytest

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.link import HostLink
from sandfleet_templates.agent.loop import Loop
from sandfleet_templates.agent.server import Server


class Turned(Exception):
    pass


class OneTurn(Loop):
    def turn(self):
        self.later(0, lambda: None)
        super().turn()
        raise Turned


@pytest.mark.parametrize("loss", ["closed", "replaced"])
def test_what_a_lost_connection_swallowed_is_sent_again_on_the_next(loss):
    server, host, received = Server(OneTurn(), None, {}), HostLink(), bytearray()

    def turn():
        with pytest.raises(Turned):
            server.run()

    def call():
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        server.attach(theirs.detach())
        for _ in range(2):  # its greeting and the new epoch, then its answer
            turn()
            turn()
            received.extend(host.receive(ours.recv(1 << 20)))
            ours.sendall(host.transmit())
        return ours

    turn()
    with call() as first:
        if loss == "closed":
            first.close()
        server.send(messages.DATA, 1, b"once")
        turn()
        with call():
            assert received == messages.encode(messages.DATA, 1, b"once")
    turn()
