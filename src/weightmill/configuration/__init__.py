"""Settings and the sheet of models, as people type them."""
