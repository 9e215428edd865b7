"""The Faust app, the lane logic under it, and the text machines under that."""
