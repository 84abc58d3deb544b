"""The checks of each target."""
