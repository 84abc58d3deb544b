"""The work of each rule, and what the rules ask."""
