"""The work of each rule."""
