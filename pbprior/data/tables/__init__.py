"""Tables: files to cells, cells to numbers, and columns to a network's inputs."""
