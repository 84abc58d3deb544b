"""The name of the table of rotary factors."""

from weightmill.models.gguf.names import ROPE_FACTORS as ROPE_FACTORS
