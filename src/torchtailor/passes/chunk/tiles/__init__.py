"""Exact spatial tiles: convolutional layers run on bands of an image or a volume, a few layers at a time.

`steps` splits a graph's norms and says what runs in tiles. `schedule` groups those steps into sweeps, given
the tensors that are kept whole. `sweep` runs one, `rewriting` puts them into a graph, and `search` chooses,
with `keeping` and a `forecast` of each choice.
"""
