"""One certified network: its export as files, and its answers on new inputs."""
