"""For PyTorch before 2.16, where only C++ can be a `Backend`, and Python can be only a whole `ProcessGroup`."""
