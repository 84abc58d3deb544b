from itertools import product

import numpy as np
import pytest

from weightmill.formats.gguf.allocation import Option, allocate, assumed_costs, estimated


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


def test_a_large_tensor_that_was_not_measured_gets_the_usual_bits():
    counts = {"table": 1000, "small": 1, **dict.fromkeys("abcd", 100)}
    measured = {name: {"q8_0": 1.0} for name in "abcd"}
    costs = measured | assumed_costs(measured, counts)
    sizes = {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q6_k": 210}
    options = {
        name: [Option(count * size, estimated(costs[name], e), e) for e, size in sizes.items()]
        for name, count in counts.items()
    }
    chosen = allocate(options, 145 * sum(counts.values()))
    assert [chosen[name].encoding for name in ("table", "a", "small")] == ["q4_k", "q4_k", "q6_k"]
