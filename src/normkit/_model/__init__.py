"""The one way to select from, feed, run, observe and edit a user's model."""
