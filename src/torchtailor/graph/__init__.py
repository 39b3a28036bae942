"""Models as ATen graphs, and the analyses of them that passes share."""
