"""The commands of `rl`. Each takes an empty parser and its words, and parses before it imports torch."""
