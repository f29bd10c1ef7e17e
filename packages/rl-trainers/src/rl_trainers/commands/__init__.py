"""The commands of `rl`. Each takes an empty parser and its words, and imports torch only once it has parsed."""
