"""From files, folders and arrays to examples."""
