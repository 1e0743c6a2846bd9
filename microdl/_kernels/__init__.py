"""Arrays in, arrays out. Nothing here knows of tensors or gradients."""
