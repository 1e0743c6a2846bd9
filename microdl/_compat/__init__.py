"""All that exists only so that PyTorch code runs. It is the top floor: only the lazy names of the root lead here."""
