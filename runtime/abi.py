"""The contract between generated code and the runtime; native/abi.h is its other half.

Saved models depend on all of it: members may be appended, never changed.
"""

from enum import IntEnum

WORD_BYTES = 8
ALIGNMENT = 64
PAGE_BYTES = 4096
MAX_THREADS = 256
NUMBER_MARK = "\x01"
NUMBERS_PER_MESSAGE = 4
NUMBER_TEXT_BYTES = 32


class Status(IntEnum):
    OK = 0
    BAD_INPUT = 1
    OUT_OF_MEMORY = 2
    CANCELLED = 3
    BUFFER_TOO_SMALL = 4
    BAD_FILE = 5
    NEWER_FILE = 6
    WRONG_CPU = 7
    SYSTEM_ERROR = 8


class Kind(IntEnum):
    ABSENT = 0
    TENSOR = 1
    SEQUENCE = 2
    MAP = 3


class ValueField(IntEnum):
    """The words of a `kiln_value`. A sequence has its count in RANK and its items in DATA."""

    KIND = 0
    DTYPE = 1
    DEVICE = 2
    RANK = 3
    DIMS = 4
    DATA = 5
    CAPACITY = 6
    OWNER = 7


class CallField(IntEnum):
    """The words of a `kiln_call`."""

    TABLE = 0
    WEIGHTS = 1
    THREADS = 2
    STATUS = 3
    CANCELLED = 4
    MEMORY_LIMIT = 5
    RANDOM_SEED = 6
    RANDOM_COUNTER = 7
    DEVICE = 8


class StreamField(IntEnum):
    """The words of a `kiln_stream_header`. Of each pair, `RUNS % 2` chooses the present one."""

    RUNS = 0
    LENGTH = 1
    OTHER_LENGTH = 2
    CAN_TRUNCATE = 3
    OTHER_CAN_TRUNCATE = 4


class Service(IntEnum):
    """The entries of the `kiln_table`."""

    PARALLEL = 0
    FAIL = 1
    ARENA = 2
    ALLOCATE = 3
    RETAIN = 4
    RELEASE = 5
    OUTPUT = 6
    SPLICE = 7
    CLOCK = 8
    DEVICE = 9
    IMPORT_STRINGS = 10
    EXPORT_STRINGS = 11
    FORMAT_NUMBER = 12
    PARSE_NUMBER = 13
    POLL = 14
    BLAME = 15
    STATE = 16
