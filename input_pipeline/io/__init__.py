"""What every other folder may use. It knows nothing of them."""
