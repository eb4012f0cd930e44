"""The errors that a user can cause. Each message names the cause and, if there is one, the remedy."""


class SlabcutError(Exception):
    """The base class of every error that a user can cause."""


class UsageError(SlabcutError):
    """An argument is invalid regardless of the data that it is applied to."""


class DamagedChunkError(SlabcutError):
    """A chunk cannot be decoded, or fails its checksum."""


class MissingDataError(SlabcutError):
    """A file that holds part of the data is missing. With `allow_missing`, that part reads as the fill value."""


class OutsideDataError(SlabcutError):
    """Raw data is stored outside the HDF5 file's directory. With `allow_outside`, it is read."""


class SourceChangedError(SlabcutError):
    """A file that the source reads was modified, replaced, removed or created after the source was opened.

    Attributes
    ----------
    file_name : str
        The name of the file that changed.
    """

    file_name = ""


class OutputExistsError(SlabcutError):
    """The output already exists. With `overwrite`, it is replaced."""


class DeviceError(SlabcutError):
    """The operation requires a GPU, and no usable GPU is available."""


class DeviceWarning(UserWarning):
    """The CPU did work that was requested of the GPU. The result is the same."""


class CancelledError(SlabcutError):
    """The operation was stopped by its `cancel` event."""
