"""No file outside models/ names a family."""

import ast
import re

from support import ROOT

from weightmill.models.reading.registry import FAMILIES

PACKAGE = ROOT / "src" / "weightmill"
# llama.cpp and Ollama call some of their architectures and tokenizers what transformers calls a
# family. These files hold those programs' words, and never see a model_type.
OF_RUNTIMES = {
    *(f"formats/gguf/{name}.py" for name in ("architectures", "naming", "read", "splitting")),
    *("formats/gguf/token_models.py", "runtime/mtmd.py"),
    *("release/ollama/builtin.py", "release/ollama/modelfile.py"),
    *("verification/gguf/configuration.py", "verification/gguf/vocabulary.py"),
}


def named(source):
    """The families in the source's strings and imports. Comments may give examples."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    words = set()
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            words.update(re.findall(r"(?<![\w.-])\w+(?![\w-]|\.cpp)", str(node.value)))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("weightmill.models"):
            words.update(node.module.split("."), (alias.name for alias in node.names))
    return words & set(FAMILIES)


def test_a_name_is_seen():
    source = '"""gpt2"""\nfrom weightmill.models import phi3\nx = "qwen3|bert" or "llama.cpp"'
    assert named(source) == {"phi3", "qwen3", "bert"}


def test_no_file_outside_models_names_a_family():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    sources = {n: path.read_text("utf-8") for n, path in files.items() if n[:7] != "models/"}
    assert {name for name, source in sources.items() if named(source)} == OF_RUNTIMES
    assert [name for name in OF_RUNTIMES if 'model_type"' in sources[name]] == []
