"""A checkpoint folder widened to BF16."""
