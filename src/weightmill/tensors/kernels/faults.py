"""What a kernel raises for values that it cannot encode."""


class NotFinite(ValueError):
    """The input holds NaN or infinity."""


class Overflow(ValueError):
    """A finite value, or the scale of its block, is too large for the stored type."""
