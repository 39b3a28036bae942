"""Costs and plans as frozen data, and their JSON. No torch."""
