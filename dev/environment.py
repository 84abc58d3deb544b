"""Bring .venv up to date with the lock file and the C kernels. Arguments are extras to add."""

import fcntl
import json
import os
import runpy
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
RECORD = VENV / "weightmill.json"
LOCK = ROOT / "requirements.lock"
MUTEX = ROOT / ".build" / "setup.lock"
KERNELS = ROOT / "src" / "weightmill" / "tensors" / "kernels"
OLDEST_PYTHON = (3, 11)
LINES_SHOWN = 20


def run(purpose: str, *command: object) -> None:
    print(f"setup: {purpose}", file=sys.stderr, flush=True)
    line = [str(word) for word in command]
    done = subprocess.run(
        line, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace"
    )
    if done.returncode:
        # pip names the packages in a conflict on its standard output alone.
        print(*done.stdout.splitlines()[-LINES_SHOWN:], sep="\n", file=sys.stderr)
        sys.exit(f"setup: {purpose} failed. Mend the cause above and run this again.")


def create() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            f"weightmill needs Python 3.11 or later, and {sys.executable} is "
            f"{sys.version.split()[0]}. Name another, as in: PYTHON=python3.11 ./build"
        )
    # In an activated .venv, sys.executable is about to be deleted.
    run("creating .venv", os.path.realpath(sys.executable), "-m", "venv", "--clear", VENV)


def install(extras: list[str]) -> None:
    pip = (PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-c", LOCK.name)
    project = f".[{','.join(extras)}]" if extras else "."
    # An isolated build would fetch a setuptools that the lock file does not govern.
    run("installing setuptools", *pip, "setuptools")
    run("installing the locked packages", *pip, "--no-build-isolation", "-e", project)


def update_packages(extras: list[str]) -> None:
    found = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    wanted = {
        "root": str(ROOT),
        "extras": sorted({*extras, *found.get("extras", [])}),
        "digest": sha256(LOCK.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest(),
    }
    # A virtual environment names its own folder in its scripts, so it does not survive a move.
    moved = found.get("root", str(ROOT)) != str(ROOT)
    if moved or not (PYTHON.exists() and (VENV / "bin" / "pip").exists()):
        create()
    elif found == wanted:
        return
    install(list(wanted["extras"]))
    partial = RECORD.with_suffix(".partial")
    partial.write_text(json.dumps(wanted))
    partial.replace(RECORD)


def update_kernels() -> None:
    digest = runpy.run_path(str(KERNELS / "stamp.py"))["source_digest"](KERNELS).encode()
    if not any(digest in built.read_bytes() for built in KERNELS.glob("_native*.so")):
        run("compiling the kernels", PYTHON, "setup.py", "-q", "build_ext", "--inplace")


def update_bytecode() -> None:
    # Where Python may not write bytecode itself, every job would compile the package afresh.
    if sys.dont_write_bytecode:
        subprocess.run([PYTHON, "-m", "compileall", "-qq", "src", "scripts"], cwd=ROOT)


def main() -> None:
    # Not in .venv, which may be cleared while the lock is held. NFS locks only writable files.
    MUTEX.parent.mkdir(exist_ok=True)
    with open(MUTEX, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("setup: waiting for another setup", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        update_packages(sys.argv[1:])
        update_kernels()
        update_bytecode()


if __name__ == "__main__":
    main()
