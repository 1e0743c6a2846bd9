"""The operations, one family to a file, each with its shape rule and derivatives."""
