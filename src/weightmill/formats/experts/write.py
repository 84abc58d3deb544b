"""output/experts: the routed experts, quantised for mlx_streaming, in up to three layouts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightmill.errors import Problems, WeightmillError, warn
from weightmill.formats import safetensors
from weightmill.formats.cards.folder import publishable
from weightmill.formats.experts.folder import (
    BLOB_SUMMARY,
    Dims,
    blob_file,
    buffer_file,
    buffer_index,
)
from weightmill.formats.experts.source import select
from weightmill.formats.inputs import Sources
from weightmill.formats.safetensors import Member
from weightmill.formats.shards import json_file
from weightmill.layout import Batch, Folder, Piece, Section, nbytes
from weightmill.losses import refuse
from weightmill.settings import Settings
from weightmill.sources.checkpoints.experts import PARTS, PROJECTIONS, Layer
from weightmill.sources.checkpoints.names import SPLIT_META
from weightmill.sources.checkpoints.packed import expert_file
from weightmill.tensors.kernels.affine import GROUP_SIZES
from weightmill.tensors.recipes.affine import Affine, Packed
from weightmill.tensors.recipes.recipe import verbatim
from weightmill.tensors.recipes.tensor import Tensor

BUFFER_FORMAT = "mlx_streaming_compute_buffer_v1"
BLOB_FORMAT = {"format": "expert_blob_v1", "quant_mode": "affine"}
PAGE_BYTES = 16384  # Apple silicon's

Files = Iterator[tuple[str, list[Piece]]]


class Segment(NamedTuple):
    """One of the nine tensors of an expert, for every expert of a layer."""

    projection: str
    part: str
    dtype: str
    shape: tuple[int, int]
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return nbytes(self.pieces[0])


def describe(sources: Sources, settings: Settings) -> Folder:
    folder = layout(select(sources, settings), settings)
    return Folder(folder.batches, publishable(sources, folder.small_files))


def layout(layers: Mapping[int, Layer], settings: Settings) -> Folder:
    dims = _common_dims(layers, settings)
    _check_limits(layers, dims, settings)
    writers = {"files": _expert_files, "buffers": _buffers, "blobs": _blob}
    batches, strides = [], set()
    for number, layer in layers.items():
        segments = [
            segment
            for projection, matrices in layer.items()
            for segment in _segments(projection, matrices, dims)
        ]
        files = {
            name: pieces
            for kind, writer in writers.items()
            if kind in settings.expert_layouts
            for name, pieces in writer(number, segments)
        }
        batches.append(Batch(f"layer {number}", files))
        strides.add(sum(segment.nbytes for segment in segments))

    meta = {"out_dir": ".", "moe_layers": list(layers), "dims": dims._asdict()}
    small = {SPLIT_META: json_file(meta)}
    if "blobs" in settings.expert_layouts:
        small[BLOB_SUMMARY] = _blob_summary(strides, list(layers), dims)
    return Folder(batches, small)


def _segments(projection: str, matrices: list[Tensor], dims: Dims) -> Iterator[Segment]:
    first = matrices[0]
    held = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    recipes = [] if held else [Affine(matrix, dims.bits, dims.group_size) for matrix in matrices]
    for section, part in enumerate(PARTS):
        pieces: list[Piece]
        if held:
            dtype = getattr(first, part).dtype
            pieces = [verbatim(getattr(matrix, part)) for matrix in held]
        else:
            dtype = "U32" if part == "weight" else "BF16"
            pieces = [Section(recipe, section) for recipe in recipes]
        yield Segment(projection, part, dtype, dims.stored(projection, part), pieces)


def _expert_files(layer: int, segments: list[Segment]) -> Files:
    named = {f"{segment.projection}.{segment.part}": segment for segment in segments}
    order = safetensors.in_order(
        Member(name, segment.dtype, segment.shape, segment.pieces[0])
        for name, segment in named.items()
    )
    header = safetensors.header(order, None)
    columns = [named[member.name].pieces for member in order]
    for expert, pieces in enumerate(zip(*columns, strict=True)):
        yield expert_file(layer, expert), [header, *pieces]


def _buffers(layer: int, segments: list[Segment]) -> Files:
    count = len(segments[0].pieces)
    tensors: dict[str, dict[str, Any]] = {}
    for segment in segments:
        path = buffer_file(layer, segment.projection, segment.part)
        yield path, segment.pieces
        tensors.setdefault(segment.projection, {})[segment.part] = {
            "dtype": segment.dtype,
            "shape_per_expert": segment.shape,
            "nbytes_per_expert": segment.nbytes,
            "file": path.rpartition("/")[2],
            "offsets": list(range(0, count * segment.nbytes, segment.nbytes)),
        }
    for projection, parts in tensors.items():
        index = {
            "format": BUFFER_FORMAT,
            "src_dir": "..",
            "layer": layer,
            "proj": projection,
            "num_experts": count,
            "tensors": parts,
        }
        yield buffer_index(layer, projection), [json_file(index)]


def _blob(layer: int, segments: list[Segment]) -> Files:
    experts = list(zip(*(segment.pieces for segment in segments), strict=True))
    stride = sum(segment.nbytes for segment in segments)
    index = {
        **BLOB_FORMAT,
        "layer": layer,
        "num_experts": len(experts),
        "stride": stride,
        "page_aligned": stride % PAGE_BYTES == 0,
        "segments": [
            {"proj": segment.projection, "tensor": segment.part, "nbytes": segment.nbytes}
            for segment in segments
        ],
    }
    yield blob_file(layer), [piece for expert in experts for piece in expert]
    yield blob_file(layer) + ".index.json", [json_file(index)]


def _blob_summary(strides: set[int], layers: list[int], dims: Dims) -> bytes:
    if len(strides) > 1:
        raise WeightmillError(
            "The layers' scales differ in dtype, and blobs have one stride for all layers. Pack "
            "layers that are alike with expert_layers, or take blobs out of expert_layouts."
        )
    (stride,) = strides
    return json_file(
        {
            **BLOB_FORMAT,
            "stride": stride,
            "page_aligned": stride % PAGE_BYTES == 0,
            "num_experts": dims.num_experts,
            "layers": layers,
            "bits": dims.bits,
            "group_size": dims.group_size,
        }
    )


def _common_dims(layers: Mapping[int, Layer], settings: Settings) -> Dims:
    """The runtime takes one set of dimensions for every matrix of every layer."""
    found: dict[Dims, Tensor] = {}
    problems = Problems()
    for layer in layers.values():
        for projection, matrices in layer.items():
            found.setdefault(_dims(projection, matrices, settings), matrices[0])
    (dims, first), *others = found.items()
    for other, matrix in others:
        differences = ", ".join(
            f"{field} {theirs} against {ours}"
            for field, theirs, ours in zip(Dims._fields, other, dims, strict=True)
            if theirs != ours
        )
        problems.add(
            f"{matrix.name} differs from {first.name}: {differences}. One folder holds experts of "
            "one kind: choose those that are alike with expert_layers and expert_projections."
        )
    ragged = {m[0].cols: m[0] for layer in layers.values() for m in reversed(layer.values())}
    for width, matrix in ragged.items():
        if width % settings.expert_group_size and not isinstance(matrix, Packed):
            fitting = [str(size) for size in GROUP_SIZES if not any(w % size for w in ragged)]
            remedy = f"Use {' or '.join(fitting)}." if fitting else "No size that MLX has does."
            problems.add(
                f"expert_group_size={settings.expert_group_size} does not divide the {width} "
                f"columns of {matrix.name}. {remedy}"
            )
    problems.raise_if_any()
    return dims


def _dims(projection: str, matrices: list[Tensor], settings: Settings) -> Dims:
    first = matrices[0]
    hidden, inner = first.shape if projection == "down_proj" else reversed(first.shape)
    if isinstance(first, Packed):
        return Dims(hidden, inner, len(matrices), first.group_size, first.bits)
    return Dims(hidden, inner, len(matrices), settings.expert_group_size, settings.expert_bits)


def _check_limits(layers: Mapping[int, Layer], dims: Dims, settings: Settings) -> None:
    firsts = [matrices[0] for layer in layers.values() for matrices in layer.values()]
    odd = [m.scales for m in firsts if isinstance(m, Packed) and m.scales.dtype != "BF16"]
    if odd:
        refuse(
            "runtime_limits",
            f"{odd[0].name} is {odd[0].dtype}, and mlx_streaming would read it as BF16. Pack from "
            "the unquantised checkpoint to get BF16 scales and biases.",
        )
    if (dims.bits, dims.group_size) != (settings.expert_bits, settings.expert_group_size):
        warn(
            f"The experts are already quantised to {dims.bits} bits in groups of "
            f"{dims.group_size}. They pass through: expert_bits and expert_group_size don't apply."
        )
    whole_experts = {"files", "blobs"} & set(settings.expert_layouts)
    if whole_experts and set(settings.expert_projections) != set(PROJECTIONS):
        warn(
            "With expert_projections, per-expert files and blobs hold only part of each expert. "
            "mlx_streaming needs all three projections in them."
        )
