"""The forms that data comes in, a file each."""
