"""The verbs that turn a step into a `Profile`."""
