"""One train loop for every task. Run it with `python -m train.main --config=configs/NAME.py`."""

__all__: list[str] = []
