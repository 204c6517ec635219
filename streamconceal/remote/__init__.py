"""Remote concealment: the wire format, the broker, workers and clients."""
