"""One flow for each command, behind both the command line and the Python interface."""
