from itertools import product

import numpy as np
import pytest

from weightmill.formats.gguf.allocation import Option, allocate


@pytest.mark.parametrize("seed", range(20))
def test_the_allocation_is_near_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    options = {}
    for name, count in zip("abcdef", (40, 9, 5, 3, 2, 1), strict=True):
        size = random.lognormal(0, 2)
        options[name] = [Option(count * bits, size / 4**bits, "q4_k") for bits in (2, 3, 4, 6)]
    room = int(random.integers(120, 360))
    chosen = allocate(options, room).values()
    fitting = (each for each in product(*options.values()) if sum(o.nbytes for o in each) <= room)
    best = min(sum(option.cost for option in each) for each in fitting)
    assert sum(option.nbytes for option in chosen) <= room
    assert sum(option.cost for option in chosen) <= 1.05 * best


@pytest.mark.parametrize(("cost", "taken"), [(0.97, "q3_k"), (0.7, "iq3_s")])
def test_a_slow_type_must_be_clearly_better(cost, taken):
    options = [Option(110, 1.0, "q3_k"), Option(110, cost, "iq3_s")]
    assert allocate({"a": options}, 200)["a"].encoding == taken
