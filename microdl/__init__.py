"""microdl: a small deep learning framework for convolutional networks."""
