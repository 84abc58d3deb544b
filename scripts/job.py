"""Every rule's command: STATE FUNCTION OUTPUT THREADS LOG. The run's worker takes it if it can."""

import _socket  # socket itself would double the time of this script
import os
import sys

import package  # noqa: F401

OWN_PROCESS = ("verdict", "measure")  # They load torch, whose threads the rule sets.


def hand_over(address: str) -> int | None:
    """Send our streams, arguments and environment, and return the job's exit status."""
    connection = _socket.socket(_socket.AF_UNIX)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    words = [*sys.argv[1:], *(f"{name}={value}" for name, value in os.environ.items() if name)]
    try:
        connection.connect(address)
        connection.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
        connection.sendall(os.fsencode("\0".join(words)) + b"\0\0")
        return (connection.recv(1) or b"\x89")[0]  # 137, as for any process that was killed
    except OSError:
        return None


address = os.environ.get("WEIGHTMILL_WORKER", "off")
status = None if address == "off" or sys.argv[2].startswith(OWN_PROCESS) else hand_over(address)
if status is None:
    from weightmill.workflow.job import main

    status = main(*sys.argv[1:])
os._exit(status)  # All is written, and taking the interpreter apart costs a fifth of its start.
