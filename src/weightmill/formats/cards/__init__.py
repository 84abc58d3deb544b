"""What travels with the weights when they are published: a model card and the licences."""
