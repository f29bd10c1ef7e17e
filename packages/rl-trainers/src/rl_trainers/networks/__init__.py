"""Networks built from specs: an encoder for any observation, optional memory, a head for any action."""
