"""The places where workers can run. Each implements `protocol.Backend`."""
