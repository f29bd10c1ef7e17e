"""One file for each algorithm, over one file for each family's update."""
