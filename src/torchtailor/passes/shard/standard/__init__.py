"""`shard(standard=True)`: the layouts that people launch, ranked, and run on torch's own engines."""
