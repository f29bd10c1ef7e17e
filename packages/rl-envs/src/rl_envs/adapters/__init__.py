"""One module per simulator protocol. Each imports its simulator only when it is used."""
