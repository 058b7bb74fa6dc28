"""Starting a server for a test, on the loopback interface."""

import socket
import time


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_listening(server, port):
    """Return when the process `server` accepts connections on `port` or has exited, or after two minutes."""
    for _ in range(600):
        with socket.socket() as connection:
            if server.poll() is not None or connection.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
