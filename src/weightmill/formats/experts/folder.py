"""The names and shapes in a folder of experts, for its writer and its reader."""

from typing import NamedTuple

BLOB_SUMMARY = "blobs/blob_index.json"


class Dims(NamedTuple):
    hidden: int
    moe_intermediate: int
    num_experts: int
    group_size: int
    bits: int

    def matrix(self, projection: str) -> tuple[int, int]:
        if projection == "down_proj":
            return self.hidden, self.moe_intermediate
        return self.moe_intermediate, self.hidden

    def stored(self, projection: str, part: str) -> tuple[int, int]:
        rows, cols = self.matrix(projection)
        return rows, cols * self.bits // 32 if part == "weight" else cols // self.group_size


def buffer_file(layer: int, projection: str, part: str) -> str:
    return f"compute_buffers/layer{layer:02d}.{projection}.{part}.bin"


def buffer_index(layer: int, projection: str) -> str:
    return f"compute_buffers/layer{layer:02d}.{projection}.index.json"


def blob_file(layer: int) -> str:
    return f"blobs/layer{layer:02d}.blob"
