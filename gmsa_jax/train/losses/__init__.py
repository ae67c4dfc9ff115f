"""The built-in losses. Each module has a `create_loss` function that returns a `Loss` for `Trainer`."""
