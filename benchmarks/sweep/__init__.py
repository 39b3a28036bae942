"""The parts of `architectures.py`."""
