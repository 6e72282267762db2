"""What `python -m input_pipeline` runs. Each command takes the parsed arguments."""
