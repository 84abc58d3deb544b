"""Idefics 3, as which the first SmolVLM is saved."""

from dataclasses import replace

from weightmill.models import smolvlm

FAMILY = replace(smolvlm.FAMILY, title="SmolVLM or Idefics 3 model")
