"""Content keys, cached parts, and the link that turns them into files."""
