"""The method. It writes no file, and knows of no hash or checkpoint."""
