"""One vocabulary, whichever files it was saved in."""
