"""From float matrices to codes and scales. The decoders are written apart, in the executor."""
