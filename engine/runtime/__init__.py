"""The resources that reads and exports run on: execution context, threads, processes, memory and blocks."""
