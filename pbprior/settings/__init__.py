"""The settings, the presets, and how they are merged."""
