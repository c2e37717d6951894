"""The trainers of the networks of `mini`."""
