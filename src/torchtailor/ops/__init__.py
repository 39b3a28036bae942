"""What each op computes and allocates, and how dimensions flow through it."""
