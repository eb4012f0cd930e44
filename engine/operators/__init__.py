"""The operators of a recipe. Each maps an `ArrayExpression` to a new one, and is declared in `registry`."""
