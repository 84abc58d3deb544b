"""Whisper, for whisper.cpp."""
