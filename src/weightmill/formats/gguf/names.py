"""The tensors of a GGUF file that are tables computed from the configuration, and no weights."""

from weightmill.models.gguf.names import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS

__all__ = ["ROPE_FACTORS", "TABLES"]

TABLES = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)
