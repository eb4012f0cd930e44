"""Qt widgets that display state and emit signals for user input. They perform no I/O."""
