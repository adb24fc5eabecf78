"""Plumbing that needs no torch: files, progress bars, seeds, warnings and plug-ins."""
