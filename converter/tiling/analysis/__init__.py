"""What each operator needs in order to compute a part of its result, and what its tensors take in memory."""
