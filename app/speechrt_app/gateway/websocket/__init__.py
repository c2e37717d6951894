"""The WebSocket that takes live text and returns its audio."""
