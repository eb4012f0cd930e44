"""Evaluates an `ArrayExpression`: scheduling, caching and decoding on a device. It imports no file format."""
