"""`fit`: cross-validates candidate recipes on noisy labels, and blends the best of them."""
