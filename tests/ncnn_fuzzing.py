"""What the fuzzer calls for a graph: read all of it, and run it."""

from fuzzing import EDGES, damage

from weightmill.formats.ncnn import read as ncnn_reader
from weightmill.runtime.ncnn import GraphRunner
from weightmill.runtime.ncnn_codec import load_codec


def read_and_run(path):
    for weight in ncnn_reader.read(path).weights.values():
        weight.values.load()
    GraphRunner(path).feed([1, 2])


def read_and_encode(path):
    ncnn_reader.read(path)
    codec = load_codec(path)
    codec.decode(codec.encode("the mill, 水車"))


def damage_words(data, rng):
    """Keep the lines well formed, so that most cases reach the operations."""
    if rng.random() < 0.3:
        return damage(data, rng)
    lines = [line.split(b" ") for line in data.split(b"\n")]
    line = rng.choice([lines[1], *[rng.choice(lines)] * 9])
    place = rng.randrange(len(line))
    key, equals, _ = line[place].rpartition(b"=")
    choices = [str(rng.choice(EDGES)).encode(), b"%d" % rng.randrange(100), rng.choice(lines)[0]]
    line[place] = key + equals + rng.choice([*choices, rng.choice(rng.choice(lines))])
    return b"\n".join(map(b" ".join, lines))
