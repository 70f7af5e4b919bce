"""What the runtimes for torch and for NumPy share: the executor, the checks on shapes, and state."""
