"""The reasons why the GPU does not decode a batch. Each message is a clause that the caller completes to a sentence."""


class UnsupportedBatchError(Exception):
    """The GPU cannot decode this batch, but remains usable."""


class StreamVerificationError(UnsupportedBatchError):
    """A stream has a wrong status, size or checksum. The CPU backend determines whether it is damaged."""

    def __init__(self) -> None:
        """Set the fixed message that the GPU could not verify some chunks."""
        super().__init__("The GPU could not verify some chunks")


class GpuError(Exception):
    """The GPU cannot be used for the rest of this read or export."""


class GpuMemoryError(GpuError):
    """The GPU is out of memory. Unlike after any other `GpuError`, it remains usable for later reads."""

    def __init__(self) -> None:
        """Set the fixed message that the GPU ran out of memory."""
        super().__init__("The GPU ran out of memory")
