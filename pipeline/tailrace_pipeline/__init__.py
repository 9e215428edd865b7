"""The stream processor: a Faust app, the logic of a lane, and the text parsers."""
