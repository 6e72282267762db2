"""The commands of `python -m input_pipeline`.

Each command is a function of the parsed arguments, and its docstring is its line in `--help`.
"""
