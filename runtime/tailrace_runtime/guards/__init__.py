"""The rules of a guards file, and the stages that apply them."""
