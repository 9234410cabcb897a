"""Everything nbflow raises. Each error is also the built-in that a programmer would catch."""


class NbflowError(Exception):
    """The base of every nbflow error."""


class GraphError(NbflowError, ValueError):
    """An argument or a combination of nodes makes no sense."""


class ShapeError(NbflowError, ValueError):
    """The operands of an op have shapes that do not fit together."""


class DTypeError(NbflowError, TypeError):
    """A value has the wrong element type, or is not the kind of thing that was expected."""


class UnknownLengthError(ShapeError, TypeError):
    """Python asked for the length of a tensor whose first dim is dynamic."""


class ArgumentError(DTypeError, GraphError):
    """A call has arguments that the function does not take, or lacks some."""


class SpellingError(NbflowError, AttributeError):
    """A name belongs to another library. The message gives nbflow's."""

    remedy = ""


class FeedError(NbflowError, ValueError):
    """A feed is missing, or does not fit its tensor."""


class FedShapeError(FeedError, ShapeError):
    """Shapes that fit as names do not fit at the sizes that were fed."""


class OutOfRangeError(FeedError, IndexError):
    """An index, a token id or a label points outside its axis."""


class DeviceError(NbflowError, RuntimeError, ValueError):
    """A back end or a device is missing, or its configuration breaks a rule."""


class OutOfMemoryError(NbflowError, MemoryError):
    """A step or a variable does not fit its device."""


class NonFiniteError(NbflowError, FloatingPointError):
    """A step produced NaN or infinity, and was not committed."""


class GradientError(NbflowError, AssertionError):
    """A gradient disagrees with finite differences."""


class FormatError(NbflowError, ValueError):
    """A file or a message is damaged, or is not in the expected format."""


class StaleGraphWarning(UserWarning):
    """Nodes are in use whose cell has since been run again."""
