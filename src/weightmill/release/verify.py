"""The checks of a release are in `verification.release`."""

from weightmill.verification.release import plan, recognise

__all__ = ["plan", "recognise"]
