"""Thrift messages in either of IoTDB's protocols. The library's C codec does the structs.

The envelope around them is handled here, since that codec cannot address IoTDB's argument id of -1.
"""

from __future__ import annotations

from typing import Any, TypeVar

from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.protocol.TCompactProtocol import TCompactProtocolAccelerated
from thrift.Thrift import TMessageType, TType
from thrift.transport.TTransport import TMemoryBuffer

from ainode.errors import quoted
from ainode.iotdb.generated.common import TApplicationError

HEADER_BYTES = 4
"""A frame is the length of its message, big-endian, and then the message."""
MAX_ITEMS = 4096
"""In one list or map. The codec itself limits nesting to 64 levels."""

CALL, REPLY, EXCEPTION = TMessageType.CALL, TMessageType.REPLY, TMessageType.EXCEPTION
_ARGUMENT_ID, _RESULT_ID = -1, 0
_BINARY_MARK, _COMPACT_MARK = 0x80, 0x82

Struct = TypeVar("Struct")


class MalformedMessage(Exception):
    """The bytes are not Thrift, or pass a limit. Nothing more from that connection can be trusted."""


def check_first_byte(byte: int) -> None:
    if byte not in (_BINARY_MARK, _COMPACT_MARK):
        raise MalformedMessage("it speaks neither Thrift's binary protocol nor its compact one")


class Message:
    """A call or a reply. Its one struct, the argument or the result, is decoded on demand."""

    __slots__ = ("_buffer", "_protocol", "_start", "compact", "kind", "method", "sequence")

    def __init__(self, payload: bytes) -> None:
        check_first_byte(payload[0] if payload else 0)
        self.compact = payload[0] == _COMPACT_MARK
        transport = TMemoryBuffer(payload)
        self._buffer = transport.cstringio_buf
        self._protocol = protocol = _open(transport, self.compact)
        self._start: int | None = None
        self.method: str
        self.kind: int
        self.sequence: int
        try:
            self.method, self.kind, self.sequence = protocol.readMessageBegin()
            if self.kind == EXCEPTION:
                self._start = self._buffer.tell()
            else:
                protocol.readStructBegin()
                if protocol.readFieldBegin()[1] == TType.STRUCT:
                    self._start = self._buffer.tell()
        except Exception as error:
            raise _malformed(error) from None

    def read(self, struct_type: type[Struct]) -> Struct:
        """A field that is absent, or whose type on the wire is another, is None. May be repeated with another type."""
        struct: Any = struct_type()
        if self._start is not None:
            self._buffer.seek(self._start)
            try:
                struct.read(self._protocol)
            except Exception as error:
                raise _malformed(error) from None
        return struct  # type: ignore[no-any-return]

    def reply(self, result: Any) -> bytes:
        """The frame that answers this call. A `TApplicationError` goes as an exception."""
        kind = EXCEPTION if isinstance(result, TApplicationError) else REPLY
        return _frame(self.method, kind, self.sequence, result, self.compact)


def call_frame(method: str, argument: Any, compact: bool) -> bytes:
    return _frame(method, CALL, 0, argument, compact)


def _frame(method: str, kind: int, sequence: int, struct: Any, compact: bool) -> bytes:
    transport = TMemoryBuffer()
    protocol = _open(transport, compact)
    protocol.writeMessageBegin(method, kind, sequence)
    if kind == EXCEPTION:
        struct.write(protocol)
    else:
        protocol.writeStructBegin("")
        if struct is not None:
            protocol.writeFieldBegin("", TType.STRUCT, _ARGUMENT_ID if kind == CALL else _RESULT_ID)
            struct.write(protocol)
            protocol.writeFieldEnd()
        protocol.writeFieldStop()
    payload: bytes = transport.getvalue()
    return len(payload).to_bytes(HEADER_BYTES) + payload


def _open(transport: Any, compact: bool) -> Any:
    protocol = TCompactProtocolAccelerated if compact else TBinaryProtocolAccelerated
    # Strings need no limit of their own: they are cut from a frame whose size has been checked.
    return protocol(transport, string_length_limit=None, container_length_limit=MAX_ITEMS, fallback=False)


def _malformed(error: Exception) -> MalformedMessage:
    # The codec raises a dozen built-in types for bad bytes, so its callers above catch them all.
    return MalformedMessage(f"its message cannot be decoded: {quoted(error, 200)}")
