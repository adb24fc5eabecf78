"""The run folder, its lock and its checkpoints, wrapped around the stages of the method."""
