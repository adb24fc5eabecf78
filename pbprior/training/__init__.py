"""The two LightningModules, the recipe, and the Trainers that run them."""
