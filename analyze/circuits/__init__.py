"""What heads and neurons do, from a store alone."""
