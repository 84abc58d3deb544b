"""The `device` setting, which is torch's name for a processor, as llama.cpp names it."""

import re
import subprocess

from weightmill.errors import WeightmillError, warn
from weightmill.measuring import runs_here

PROGRAM = "llama-perplexity"
# torch says cuda for AMD's cards too, and Vulkan drives any card.
_BACKENDS = {"cuda": "CUDA|ROCm|Vulkan", "mps": "MTL|Metal", "xpu": "SYCL|Vulkan"}
_LISTING_SECONDS = 60


def check_device(device: str) -> None:
    if device != "cpu" and runs_here() and _named(device) is None:
        raise WeightmillError(f"{_lacking(device)} Install one that has, or set device=cpu.")


def device_options(device: str) -> dict[str, str]:
    name = None if device == "cpu" else _named(device)
    if name is None and device != "cpu":
        warn(f"{_lacking(device)} Quality is measured on the CPU.")
    return {"--device": "none"} if name is None else {"--device": name, "--gpu-layers": "999"}


def _lacking(device: str) -> str:
    return f"The llama.cpp on PATH has no device for device={device}."


def _named(device: str) -> str | None:
    kind, _, number = device.partition(":")
    line = [PROGRAM, "--list-devices"]
    listed = subprocess.run(line, capture_output=True, timeout=_LISTING_SECONDS, check=False).stdout
    names = re.findall(rf"(?m)^ +((?:{_BACKENDS[kind]})\d*):", listed.decode(errors="replace"))
    return next(iter(names[int(number or 0) :]), None)
