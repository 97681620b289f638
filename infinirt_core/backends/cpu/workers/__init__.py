"""The CPU's streams and executable graphs."""
