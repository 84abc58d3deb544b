"""Runs a command and prints what it cost, as JSON. The command's output goes to standard error.

A child's peak resident size starts at its parent's, so this small process stands between the
benchmark and the command.
"""

import json
import os
import sys
import threading
import time

POLL_SECONDS = 0.02


def free_bytes() -> int:
    usage = os.statvfs(".")
    return usage.f_bfree * usage.f_frsize


def main(command: list[str]) -> int:
    free = [free_bytes()]

    def watch_disk() -> None:
        while True:
            time.sleep(POLL_SECONDS)
            free.append(free_bytes())

    threading.Thread(target=watch_disk, daemon=True).start()
    start = time.perf_counter()
    child = os.posix_spawnp(
        command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)]
    )
    # The usage covers all descendants: the sum of their times, and the largest of their peaks.
    _, status, usage = os.wait4(child, 0)
    cost = {
        "wall": time.perf_counter() - start,
        "cpu": usage.ru_utime + usage.ru_stime,
        "memory": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        "disk": free[0] - min(*free, free_bytes()),
    }
    print(json.dumps(cost))
    return 1 if status else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
