from typing import Any

from weightmill.formats.gguf.write import describe as describe


def quantized(*_: Any) -> Any:
    raise NotImplementedError
