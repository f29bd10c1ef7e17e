"""From a tape to a program of the C++ executor. An operation without a rule here runs in torch."""
