"""A mixture's experts, packed for streaming."""
