"""Checking mode and tracing: wrapper plugins that cost nothing while they are off."""
