"""Model families: a config reader and a name table each."""
