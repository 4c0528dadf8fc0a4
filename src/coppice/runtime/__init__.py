"""Builds the generator and learners that a run uses, and plans their memory."""
