"""The architectures that Ollama treats in a way of its own."""

from weightmill.release.ollama.pattern import ASSISTANT, Chat

# For these it ignores a template. Each of its renderers that we can hold to one has its last text.
RENDERERS: dict[str, dict[str, str]] = {
    "gemma4": {"gemma4-small": "", "gemma4-large": "<|channel>thought\n<channel|>"},
    **{name: {} for name in ("laguna", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni")},
}
# Ollama's renderer writes their BOS, and llama.cpp adds it whatever a file says. So a file that
# asked for it would get two in Ollama.
WRITES_BOS = ("gemma4",)
# Ollama 0.24 runs these only in an engine that takes no projector, and with one fails to load them.
WITHOUT_PROJECTOR = ("gemma4", "qwen35", "qwen35moe")


def builtin_prompt(ending: str, chat: Chat) -> str:
    turns = (
        f"<|turn>{'model' if role == ASSISTANT else role}\n{text.strip()}<turn|>\n"
        for role, text in chat.messages
    )
    return f"<bos>{''.join(turns)}<|turn>model\n{ending}"
