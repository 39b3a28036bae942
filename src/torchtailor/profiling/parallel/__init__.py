"""The standard kinds of parallelism, on torch's own engines: DDP, FSDP2 and `parallelize_module`."""
