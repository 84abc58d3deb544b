"""The forward pass of the canonical model, in NumPy and float32, with a KV cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.models.decoder.model import Decoder, Experts, Rope
from weightmill.models.decoder.rope import frequencies
from weightmill.runtime.weights import KEPT_BYTES, Weights

# Tokens that go through the layers together. It bounds the attention scores of a long prompt.
BATCH = 256

Rotation = Callable[[Array], Array]


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = weights / weights.sum(axis=-1, keepdims=True)
    return result


def _capped(x: Array, cap: float) -> Array:
    result: Array = cap * np.tanh(x / cap) if cap else x
    return result


_erf = np.vectorize(math.erf, otypes=[np.float32])
_TANH_SCALE = math.sqrt(2 / math.pi)

ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(_TANH_SCALE * (x + 0.044715 * x * x * x))),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
}


class Runner:
    def __init__(self, model: Decoder, kept_bytes: int = KEPT_BYTES) -> None:
        """Matrices beyond `kept_bytes` are decoded again at each use."""
        self._config = config = model.config
        self._weights = Weights(model.tensors, kept_bytes)
        self._ropes = {rope for rope in (config.rope, config.window_rope) if rope}
        self.context = config.max_seq_len
        self.reset()

    def reset(self, length: int = 0) -> None:
        """`length` is that of the text to come, on which LongRoPE's frequencies depend."""
        config = self._config
        self._position, self._fed = 0, list[int]()
        self._frequencies = {r: frequencies(r, config.head_dim, length) for r in self._ropes}
        # For each layer, (keys and values, heads, positions, head_dim). It grows as it fills.
        self._caches = [np.empty((2, config.n_kv_head, 0, config.head_dim), np.float32)]
        self._caches *= config.n_layer

    def feed(self, ids: Sequence[int]) -> Array:
        """The logits after each of these tokens, which follow those fed since the last reset."""
        return self._logits(self._states(ids))

    def advance(self, ids: Sequence[int]) -> Array:
        """The last row of what `feed` would give, without the work and memory of the others."""
        return self._logits(self._states(ids)[-1:])

    # A sigmoid may overflow on its way to 0, and damaged weights show as NaN in the logits.
    @np.errstate(all="ignore")
    def _states(self, ids: Sequence[int]) -> Array:
        size = self._config.vocab_size
        if self._position + len(ids) > self.context:
            raise WeightmillError(
                f"{self._position + len(ids)} tokens do not fit the context of {self.context}."
            )
        for number in ids:
            if not 0 <= number < size:
                raise WeightmillError(f"The model has {size} tokens, and none has id {number}.")
        length, earlier = self._position + len(ids), list[int]()
        limits = (rope.original_max_seq_len for rope in self._ropes if rope.scaling == "longrope")
        if any(self._position <= limit < length for limit in limits):
            # The frequencies change for the whole text, so the cached keys are void.
            earlier = self._fed
            self.reset(length)
        ids = [*earlier, *ids]
        self._fed += ids
        states = np.empty((len(ids), self._config.d_model), np.float32)
        for start in range(0, len(ids), BATCH):
            states[start : start + BATCH] = self._forward(ids[start : start + BATCH])
        return states[len(earlier) :]

    @np.errstate(all="ignore")
    def _logits(self, states: Array) -> Array:
        head = "wte" if self._config.tied else "lm_head"
        logits = self._weights.apply(head, self._norm("norm_final", states))
        logits /= self._config.logits_divisor
        return _capped(logits, self._config.logits_cap)

    def _forward(self, ids: Sequence[int]) -> Array:
        config, weights = self._config, self._weights
        positions = np.arange(self._position, self._position + len(ids))
        x = weights.rows("wte", ids) * config.embedding_multiplier
        if config.rope is None:
            x += weights.rows("wpe", positions.tolist())
        rotations = {rope: self._rotation(rope, positions) for rope in self._ropes}
        for layer in range(config.n_layer):
            rope = config.rope_of(layer)
            rotate = rotations[rope] if rope else lambda heads: heads
            attend = partial(self._attention, layer, positions=positions, rotate=rotate)
            x += self._branch(f"l{layer}.norm1", attend, x)
            if config.experts and config.experts.mask[layer]:
                feed = partial(self._mixture, f"l{layer}.moe", experts=config.experts)
            else:
                feed = partial(self._feed_forward, f"l{layer}.ffn")
            x += self._branch(f"l{layer}.norm2", feed, x)
        self._position += len(ids)
        return x

    def _branch(self, norm: str, compute: Callable[[Array], Array], x: Array) -> Array:
        """What attention or a feed-forward layer adds to the residual stream."""
        config = self._config
        y = compute(self._norm(norm, x) if config.pre_norms else x)
        y = self._norm(f"{norm}_post", y) if config.post_norms else y
        return y * config.residual_multiplier

    def _norm(self, name: str, x: Array) -> Array:
        if self._config.norm == "rms":
            return self._rms_norm(name, x)
        centred = x - x.mean(axis=-1, keepdims=True)
        normed: Array = self._rms_norm(name, centred) + self._weights.vector(f"{name}.bias")
        return normed

    def _rms_norm(self, name: str, x: Array) -> Array:
        spread = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._config.norm_eps)
        normed: Array = x / spread * self._weights.vector(name)
        return normed

    def _rotation(self, rope: Rope, positions: Array) -> Rotation:
        angles = np.outer(positions, self._frequencies[rope])
        cos = (np.cos(angles) * rope.attention_factor).astype(np.float32)
        sin = (np.sin(angles) * rope.attention_factor).astype(np.float32)
        pairs = angles.shape[1]

        def rotate(heads: Array) -> Array:
            first, second, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
            turned = first * cos - second * sin, second * cos + first * sin
            return np.concatenate([*turned, rest], -1)

        return rotate

    def _attention(self, layer: int, x: Array, positions: Array, rotate: Rotation) -> Array:
        config, name = self._config, f"l{layer}.attn"

        def heads(matrix: str) -> Array:
            y = self._weights.apply(f"{name}.w{matrix}", x)
            if config.qk_norm and matrix != "v":
                width = y.shape[1] if config.qk_norm_across_heads else config.head_dim
                y = self._rms_norm(f"{name}.{matrix}_norm", y.reshape(-1, width))
            return y.reshape(len(x), -1, config.head_dim).transpose(1, 0, 2)

        q, k, v = map(heads, "qkv")
        window = config.sliding_windows[layer] if config.sliding_windows else 0
        first = max(0, self._position - window + 1) if window else 0
        keys, values = self._remember(layer, rotate(k), v)[:, :, np.newaxis, first:]
        distance = positions[:, np.newaxis] - np.arange(first, self._position + len(x))
        hidden = (distance < 0) | (distance >= (window or self.context))
        groups = rotate(q).reshape(config.n_kv_head, -1, len(x), config.head_dim)
        scores = groups @ keys.swapaxes(-1, -2) * (config.attention_scale or config.head_dim**-0.5)
        mixed = _softmax(np.where(hidden, -np.inf, _capped(scores, config.attention_cap))) @ values
        return self._weights.apply(f"{name}.wo", mixed.transpose(2, 0, 1, 3).reshape(len(x), -1))

    def _remember(self, layer: int, keys: Array, values: Array) -> Array:
        """Add to the layer's cache, and return all that it holds."""
        cache, start, end = self._caches[layer], self._position, self._position + keys.shape[1]
        if end > cache.shape[2]:
            more = min(2 * end, self.context) - cache.shape[2]
            cache = self._caches[layer] = np.pad(cache, [(0, 0), (0, 0), (0, more), (0, 0)])
        cache[0, :, start:end], cache[1, :, start:end] = keys, values
        return cache[:, :, :end]

    def _feed_forward(self, name: str, x: Array) -> Array:
        apply, activation = self._weights.apply, ACTIVATIONS[self._config.activation]
        up = apply(f"{name}.w1", x)
        inner = activation(apply(f"{name}.wg", x)) * up if self._config.gated else activation(up)
        return apply(f"{name}.w2", inner)

    def _mixture(self, name: str, x: Array, experts: Experts) -> Array:
        probabilities = _softmax(self._weights.apply(f"{name}.router", x))
        chosen = np.argsort(-probabilities, axis=-1, kind="stable")[:, : experts.top_k]
        shares = np.take_along_axis(probabilities, chosen, axis=-1)
        if experts.renormalise:
            shares /= shares.sum(axis=-1, keepdims=True)
        y = np.zeros_like(x)
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            output = self._feed_forward(f"{name}.exp{expert}", x[tokens])
            y[tokens] += shares[tokens, ranks, np.newaxis] * output
        if experts.d_shared:
            share = _sigmoid(self._weights.apply(f"{name}.shared.router", x))
            y += share * self._feed_forward(f"{name}.shared", x)
        return y
