"""Fetching and opening the images in prompts."""
