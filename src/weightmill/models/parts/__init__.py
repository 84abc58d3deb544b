"""Entries and rows that the families' tables share."""
