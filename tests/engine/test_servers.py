"""A stage that reaches a server which it did not start is not cached, unless it has `network`."""

import os
import socket
import sys
import tempfile
from contextlib import ExitStack

import pytest
from projects import shell

from ipubuild import Stage, Target

KINDS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM, "s.connect_ex(A)"),
    "udp": (socket.AF_INET, socket.SOCK_DGRAM, "s.sendto(b'x', A)"),
    "message": (socket.AF_INET, socket.SOCK_DGRAM, "s.sendmsg([b'x'], [], 0, A)"),
    "path": (socket.AF_UNIX, socket.SOCK_STREAM, "s.connect_ex(A)"),
    "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, "s.connect_ex(A)"),
}


@pytest.fixture(params=KINDS)
def client(request):
    """A server of the test's own, and code that asks it at the address `A`."""
    family, kind, call = KINDS[request.param]
    with ExitStack() as stack:
        server = stack.enter_context(socket.socket(family, kind))
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/s"
        server.bind({"path": path, "abstract": f"\0{path}"}.get(request.param, ("127.0.0.1", 0)))
        if kind == socket.SOCK_STREAM:
            server.listen()
        new = f"socket.socket({int(family)}, {int(kind)})"
        yield server, f"import socket; A = {server.getsockname()!r}; new = lambda: {new}; s = new()", call


def command(folder, code, **settings):
    script = f"{sys.executable} -ISB ask.py >o"
    rule = shell("s", script, inputs=["ask.py"], **{"outputs": ["o"], **settings})
    folder.write({"ask.py": code, "rules/t.toml": rule})
    return [bool(folder.build()) for _ in range(2)]


@pytest.mark.parametrize("is_up", [True, False])
def test_another_s_server_voids_the_result_even_if_it_is_down(folder, client, is_up, capfd):
    server, start, call = client
    if not is_up:
        server.close()
    assert command(folder, f"{start}; {call}") == [True, True]
    assert "it asked a server that it did not start" in capfd.readouterr().err
    assert command(folder, f"{start}; {call}", network=True) == [True, False]
    assert command(folder, f"{start}; {call}") == [True, True]


def test_a_verdict_has_the_network_unless_it_declines(folder, client):
    _, start, call = client
    assert command(folder, f"{start}; {call}", pool="verdict") == [True, False]
    assert command(folder, f"{start}; {call}", pool="verdict", network=False) == [True, True]


def test_it_may_wait_for_and_ask_a_server_of_its_own(folder, client):
    server, start, call = client
    if isinstance(address := server.getsockname(), str):
        os.remove(address)  # noqa: PTH107
    server.close()
    own = "own = new(); own.bind(A); own.type == socket.SOCK_STREAM and own.listen()"
    assert command(folder, f"{start}; {call}; {own}; s = new(); {call}") == [True, False]


def test_its_own_server_may_take_any_port_and_lie_in_a_child(folder):
    code = """
        import os, socket
        server = socket.create_server(("127.0.0.1", 0))
        if not os.fork():
            server.accept()[0].send(b"own")
        else:
            print(socket.create_connection(("localhost", server.getsockname()[1])).recv(9))
    """
    assert command(folder, code) == [True, False]
    assert folder.read("build/t/o") == "b'own'\n"


def test_a_named_pipe_is_a_server(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert command(folder, f"import os; os.open('{pipe}', os.O_RDONLY | os.O_NONBLOCK)") == [True, True]


@pytest.mark.parametrize("network", [False, True])
def test_a_function_is_held_to_the_same(folder, client, network):
    _, start, call = client
    folder.write({"work.py": f"def run() -> int:\n    {start}; {call}\n    return 1"})
    target = Target("t", {"o": Stage("t/s", "work:run", network=network)})
    assert [bool(folder.build(target)) for _ in range(2)] == [True, not network]


def test_a_server_may_have_read_any_input(folder, client):
    _, start, call = client
    folder.write({"ask.py": f"{start}; {call}", "package": "1"})
    script = f"{sys.executable} -ISB ask.py"
    folder.write({"rules/t.toml": shell("s", script, inputs=["ask.py", "package"], pool="verdict")})
    assert [folder.build(), folder.build()] == [{"s"}, set()]
    folder.write({"package": "2"})
    assert folder.build() == {"s"}


def test_its_own_server_may_answer_a_datagram(folder):
    code = """
        import socket
        server, plain, connected = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(3))
        server.bind(("127.0.0.1", 0))
        connected.connect(server.getsockname())
        for client in plain, connected:
            client.sendto(b"x", server.getsockname())
            server.sendto(*server.recvfrom(9))
    """
    assert command(folder, code) == [True, False]
