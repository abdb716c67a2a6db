"""What the layers keep between steps, and who holds it."""
