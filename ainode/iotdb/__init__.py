"""The front end that Apache IoTDB talks to: a Thrift server, and membership of a cluster."""

from ainode.iotdb.front_end import IoTDBFrontEnd

__all__ = ["IoTDBFrontEnd"]
