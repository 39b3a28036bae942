"""Costs per op and per FX node, observed from autograd through the trace of an estimate."""
