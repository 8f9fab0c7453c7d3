"""The one way in which a model is run: batches, reads, edits, gradients and decoding."""
