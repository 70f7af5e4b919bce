"""Running a program on NumPy arrays, through pycuda and with no torch."""
