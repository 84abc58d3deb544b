"""A quantised checkpoint with its MTP layers put back."""
