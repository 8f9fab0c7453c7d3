"""The cells of calibration.py. Each takes a folder, a number of trials and a seed, and gives `Rates`."""
