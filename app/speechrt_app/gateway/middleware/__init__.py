"""The middleware that every request passes before it reaches a route: tracking, limits and authentication."""
