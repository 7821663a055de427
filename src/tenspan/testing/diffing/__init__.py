"""Finding the first bad layer: recording activations, and comparing two dumps of them."""
