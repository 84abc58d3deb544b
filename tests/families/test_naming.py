"""No file outside models/ names a family."""

import ast

from support import ROOT

from weightmill.models.reading.registry import FAMILIES

PACKAGE = ROOT / "src" / "weightmill"
# These hold a runtime's own names for architectures and tokenizers, or transformers' for its
# tokenizer classes. They apply to any GGUF file or tokenizer, whether or not a table made it.
OF_RUNTIMES = {
    "formats/gguf/architectures.py",
    "formats/gguf/naming.py",
    "formats/gguf/splitting.py",
    "formats/gguf/token_models.py",
    "formats/gguf/tokenizer.py",
    "release/ollama/builtin.py",
    "sources/tokenizers/declarations.py",
    "verification/gguf/configuration.py",
    "verification/gguf/vocabulary.py",
}
# GGUF's names for kinds of tokenizer.
TOKENIZER_MODELS = {"gpt2"}


def named_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value.replace("-", "_")
        elif isinstance(node, ast.ImportFrom) and str(node.module).startswith("weightmill.models"):
            yield from (node.module.split(".")[-1], *(alias.name for alias in node.names))


def test_only_the_tables_name_a_model_type():
    names = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = {
        name: sorted(set(named_in(path)).intersection(FAMILIES) - TOKENIZER_MODELS)
        for name, path in names.items()
        if not name.startswith("models/") and name not in OF_RUNTIMES
    }
    assert {name: families for name, families in found.items() if families} == {}


def test_the_tables_are_read_without_knowing_gguf_files():
    readers = (PACKAGE / "models" / "reading").glob("*.py")
    assert [path.name for path in readers if "models.gguf" in path.read_text()] == []
