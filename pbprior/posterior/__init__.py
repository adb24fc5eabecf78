"""Gaussians over a module's parameters: their KL, and the error of the Gibbs classifier."""
