"""What every analysis shares: samples, intervals, saved results and charts."""
