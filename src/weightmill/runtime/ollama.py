"""The real Ollama, on a port and in a folder of its own."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError

PROGRAM = "ollama"
_HOST = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS, _TIMEOUT_SECONDS = 120, 30, 3600
_PAUSE_SECONDS = 0.05
# A context that holds any conversation of the checks, and that needs little memory.
_OPTIONS = {"num_ctx": 2048, "num_gpu": 0, "num_thread": 1, "temperature": 0}

Messages = Sequence[tuple[str, str]]  # roles and contents


@dataclass(frozen=True)
class Ollama:
    port: int
    environment: Mapping[str, str]
    log: Path

    def create(self, name: str, modelfile: Path) -> None:
        done = subprocess.run(
            [PROGRAM, "create", name, "-f", str(modelfile)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=self.environment,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").rpartition("Error: ")[2].strip()
            raise WeightmillError(f"ollama create refuses {modelfile.name}: {said:.300}")

    def prompt(self, name: str, messages: Messages, **request: Any) -> str:
        """The text that the model would be given. Ollama loads the model even so."""
        answer = self.chat(name, messages, _debug_render_only=True, truncate=False, **request)
        return str(answer["_debug_info"].get("rendered_template", ""))

    def chat(self, name: str, messages: Messages, most_tokens: int = 1, **request: Any) -> Any:
        turns = [{"role": role, "content": content} for role, content in messages]
        options = _OPTIONS | {"num_predict": most_tokens}
        asked = {"model": name, "messages": turns, "stream": False, "options": options}
        return self.ask("/api/chat", asked | request)

    def embed(self, name: str, text: str) -> list[float]:
        answer = self.ask("/api/embed", {"model": name, "input": text, "options": _OPTIONS})
        return list(answer["embeddings"][0])

    def ask(self, path: str, request: Mapping[str, Any] | None = None) -> Any:
        logged = self.log.stat().st_size
        try:
            with closing(HTTPConnection(_HOST, self.port, _TIMEOUT_SECONDS)) as connection:
                body = None if request is None else json.dumps(request)
                connection.request("GET" if body is None else "POST", path, body)
                answer = json.load(connection.getresponse())
        except (OSError, HTTPException, ValueError) as error:
            raise WeightmillError(f"Ollama gives no answer: {error}") from None
        if "error" in answer:
            lines = self.log.read_bytes()[logged:].decode(errors="replace").splitlines()
            causes = [line for line in lines if line.startswith("llama_model_load: error")]
            raise WeightmillError(f"Ollama fails: {' '.join([*causes[-1:], answer['error']]):.400}")
        return answer


@contextmanager
def serving(folder: Path) -> Iterator[Ollama]:
    """A server that keeps its key, its log and its copies of models in the folder."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("OLLAMA_")}
    environment = inherited | {
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_HOST": f"{_HOST}:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    ollama = Ollama(port, environment, folder / "ollama.log")
    with open(ollama.log, "wb") as log:
        server = subprocess.Popen(
            [PROGRAM, "serve"], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
    try:
        _await(ollama, server)
        yield ollama
    finally:
        server.terminate()  # It then ends its runners.
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _await(ollama: Ollama, server: "subprocess.Popen[bytes]") -> None:
    """Until its own log says that it has the port, whatever answers there is another's."""
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if b"Listening on" in ollama.log.read_bytes():
            with suppress(WeightmillError):
                ollama.ask("/api/version")
                return
        time.sleep(_PAUSE_SECONDS)
    said = ollama.log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
    raise OSError(f"ollama serve did not start: {said:.200}")
