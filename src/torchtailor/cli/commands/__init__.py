"""The verbs. `NAME.py` holds a function `NAME`, whose docstring is its help.

A parameter annotated with a dataclass, such as `StepOptions`, stands for all the options in it.
Import torch, and whatever imports it, inside the function.
"""
