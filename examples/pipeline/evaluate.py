"""How much of a text a converted model recites from its start. Usage: evaluate.py MODEL TEXT"""

import json
import subprocess
import sys
from difflib import SequenceMatcher
from pathlib import Path

PROMPT_CHARACTERS = 12


def main(model: str, path: str) -> None:
    text = Path(path).read_text("utf-8").strip()
    prompt, count = text[:PROMPT_CHARACTERS], len(text) - PROMPT_CHARACTERS
    command = [sys.executable, "-m", "weightmill", "run", model, f"--prompt={prompt}", f"-n{count}"]
    said = subprocess.check_output(command, encoding="utf-8").strip()
    recited = SequenceMatcher(None, said, text, autojunk=False).ratio()
    print(json.dumps({"recited": recited, "said": said}))


if __name__ == "__main__":
    main(*sys.argv[1:])
