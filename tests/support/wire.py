"""A Thrift client that calls an AINode as a DataNode does. It shares no code with the server, and needs only numpy.

A request is a dict from field id to value, and the value's Python type chooses its Thrift type: bool, int (i32),
`Long`, str or bytes, a list of strings, `Map` (of strings) or another dict (a struct). Replies come back as dicts
by field id, with strings as bytes.
"""

import itertools
import socket
import struct

import numpy as np

OK = 200


class Long(int):
    """An i64."""


class Map(dict):
    """A map<string, string>."""


class StatusError(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message


class ThriftError(Exception):
    """The node answered with an application exception instead of a result."""


def sized(data):
    return len(data).to_bytes(4) + data


def pack(value):
    """A value's Thrift type and its bytes in the binary protocol."""
    match value:
        case bool():
            return 2, bytes([value])
        case Long():
            return 10, value.to_bytes(8, signed=True)
        case int():
            return 8, value.to_bytes(4, signed=True)
        case str():
            return 11, sized(value.encode())
        case bytes():
            return 11, sized(value)
        case list():
            return 15, b"\x0b" + len(value).to_bytes(4) + b"".join(pack(item)[1] for item in value)
        case Map():
            texts = (pack(str(text))[1] for text in itertools.chain(*value.items()))
            return 13, b"\x0b\x0b" + len(value).to_bytes(4) + b"".join(texts)
    body = bytearray()
    for number, item in value.items():
        kind, data = pack(item)
        body += bytes([kind]) + number.to_bytes(2, signed=True) + data
    return 12, bytes(body + b"\0")


def frame(method, request=None, sequence=0, kind=1):
    """One whole call. IoTDB's services give their only argument the field id -1."""
    arguments = {} if request is None else {-1: request}
    return sized(bytes([0x80, 1, 0, kind]) + pack(method)[1] + pack(sequence)[1] + pack(arguments)[1])


class Cursor:
    def __init__(self, data):
        self.data, self.at = data, 0

    def bytes(self, count):
        self.at += count
        assert self.at <= len(self.data), "the message is cut short"
        return self.data[self.at - count : self.at]

    def int(self, width):
        return int.from_bytes(self.bytes(width), signed=True)

    def value(self, kind):
        match kind:
            case 2 | 3 | 6 | 8 | 10:
                return self.int({6: 2, 8: 4, 10: 8}.get(kind, 1))
            case 4:
                return struct.unpack("!d", self.bytes(8))[0]
            case 11:
                return self.bytes(self.int(4))
            case 12:
                return {self.int(2): self.value(field) for field in iter(lambda: self.int(1), 0)}
            case 13:
                keys, values = self.bytes(2)
                return {self.value(keys): self.value(values) for _ in range(self.int(4))}
            case 15:
                items = self.int(1)
                return [self.value(items) for _ in range(self.int(4))]
        raise AssertionError(f"unexpected Thrift type {kind}")


def write_block(values):
    """[rows] or [columns, rows] as a TsBlock of DOUBLE columns, with a null for each NaN."""
    columns = np.atleast_2d(np.asarray(values, ">f8"))
    count, rows = columns.shape
    parts = [count.to_bytes(4), b"\4" * count, rows.to_bytes(4), b"\2" * (count + 1)]
    parts += [b"\0", np.arange(rows, dtype=">i8").tobytes()]
    for column in columns:
        missing = np.isnan(column)
        parts += [b"\1" + bytes(np.packbits(missing)) if missing.any() else b"\0", column[~missing].tobytes()]
    return b"".join(parts)


def read_block(block):
    """A reply's DOUBLE columns: [rows] if there is one, or else [columns, rows]."""
    cursor = Cursor(block)
    count = cursor.int(4)
    assert cursor.bytes(count) == b"\4" * count, "every column must be DOUBLE"
    rows = cursor.int(4)
    assert cursor.bytes(count + 1) == b"\2" * (count + 1), "every column must be plainly encoded"
    bodies = [cursor.bytes(1 + 8 * rows) for _ in range(count + 1)]
    assert cursor.at == len(block), "the block has bytes left over"
    assert not any(body[0] for body in bodies), "no column may hold nulls"
    columns = np.array([np.frombuffer(body, ">f8", offset=1) for body in bodies[1:]], float)
    return columns[0] if count == 1 else columns


class Client:
    """One blocking connection to a port on loopback. `tls` is an ssl.SSLContext."""

    def __init__(self, port, timeout_s=120, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout_s)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.sequence = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def send(self, method, request=None):
        self.sequence += 1
        self.socket.sendall(frame(method, request, self.sequence))

    def receive(self):
        """The next reply's sequence number and result."""
        cursor = Cursor(self._read(int.from_bytes(self._read(4))))
        version, _, sequence, body = cursor.bytes(4), cursor.value(11), cursor.int(4), cursor.value(12)
        if version != b"\x80\1\0\2":
            raise ThriftError(body[1].decode())
        return sequence, body[0]

    def call(self, method, request=None):
        """The result, whatever its status."""
        self.send(method, request)
        sequence, result = self.receive()
        assert sequence == self.sequence
        return result

    def ask(self, method, request=None):
        """The result, or a `StatusError`."""
        result = self.call(method, request)
        status = result if isinstance(result[1], int) else result[1]
        if status[1] != OK:
            raise StatusError(status[1], status[2].decode())
        return result

    def forecast(self, model, values, horizon, **options):
        return read_block(self.ask("forecast", {1: model, 2: write_block(values), 3: horizon, 7: Map(options)})[2][0])

    def heartbeat(self):
        return self.call("getAIHeartbeat", {1: Long(self.sequence), 2: False})[2].decode()

    def register(self, model, folder):
        self.ask("registerModel", {1: model, 2: f"file://{folder}"})

    def drop(self, model):
        self.ask("deleteModel", {1: model})

    def load(self, model, devices=("cpu",)):
        self.ask("loadModel", {1: model, 2: list(devices)})

    def unload(self, model, devices=("cpu",)):
        self.ask("unloadModel", {1: model, 2: list(devices)})

    def loaded(self, devices=()):
        """The models on each device."""
        found = self.ask("showLoadedModels", {1: list(devices)})[2]
        return {device.decode(): {model.decode() for model in models} for device, models in found.items()}

    def _read(self, count):
        data = bytearray()
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise ConnectionResetError("the node closed the connection")
            data += more
        return bytes(data)
