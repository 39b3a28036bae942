"""Every private name of torch that we use, so that a new release of torch breaks only this package."""
