"""The commands of `python -m input_pipeline`.

Each command is a function of the parsed arguments. Its docstring is its description in `--help` and on the
reference page.
"""
