"""The `.nest` language: text to a checked `Program`."""
