"""The steps that run on the host on every platform: policies and their like, views, and NumPy functions.

Each example there pays only for what it drew, and the batches do not depend on the devices.
"""
