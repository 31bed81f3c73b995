"""Reads TensorFlow's meshes and layouts into the plain numbers of `sharding`."""

import json
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _tf
from ..cluster import store
from ..sharding.grid import Grid, Ints, Spec

dtensor = tf.experimental.dtensor


def local_devices(mesh: Any) -> Ints:
    """The places in the mesh of this client's devices, in the order that `pack` takes them."""
    return np.array(mesh.local_device_ids(), np.int64) - mesh.min_global_device_id()


def client_id(mesh: Any) -> int:
    return dtensor.client_id() if mesh.num_local_devices() < mesh.size else 0


def read_grid(mesh: Any, timeout: float) -> Grid:
    if not isinstance(mesh, dtensor.Mesh):
        raise TypeError(f"mesh must be a tf.experimental.dtensor.Mesh, got {mesh!r}.")
    if not mesh.num_local_devices():
        raise ValueError(
            f"This client has no device in the mesh {mesh.to_string()}. "
            "Make the dataset only on the clients that have."
        )
    dims = dict(zip(mesh.dim_names, mesh.shape(), strict=True))
    if mesh.num_local_devices() == mesh.size:
        return Grid.in_blocks(dims)
    clients = dtensor.num_clients()
    if clients == 1:
        raise ValueError(
            f"The mesh has {mesh.size} devices, of which {mesh.num_local_devices()} are local, "
            "but this job has one client. Call dtensor_input.initialize() or set DTENSOR_JOBS."
        )
    if devices := mesh.global_devices():
        owners = np.array([tf.DeviceSpec.from_string(device).task for device in devices])
        return Grid(tuple(dims), tuple(dims.values()), owners)
    # A mesh lists only its local devices, so each client tells the others which those are. The
    # usual equal runs need no waiting; the clients compare their grids before the first batch.
    client, places = dtensor.client_id(), sorted(local_devices(mesh).tolist())
    key = f"devices/{zlib.crc32(f'{mesh.name} {dims}'.encode()):x}"
    grid = Grid.in_blocks(dims, clients)
    told = json.loads(store.publish(f"{key}/{places[0]}", json.dumps([client, places])))
    if len(places) * clients == mesh.size and grid.devices_of(client).tolist() == places:
        return grid
    if told != [client, places]:
        raise ValueError(
            f"Two meshes of shape {grid} give their devices to different clients. "
            "Give each its own mesh_name, or list its global_devices."
        )
    owners = np.full(mesh.size, -1)
    for place in range(mesh.size):
        if owners[place] < 0:
            what = f"the client of device {place} to make a dataset on the mesh {grid}"
            owner, theirs = json.loads(store.fetch(f"{key}/{place}", timeout, what))
            owners[theirs] = owner
    return Grid(grid.names, grid.sizes, owners)


def read_spec(layout: Any) -> Spec:
    return tuple(None if name == dtensor.UNSHARDED else name for name in layout.sharding_specs)


def make_layout(spec: Spec, mesh: Any) -> Any:
    return dtensor.Layout([name or dtensor.UNSHARDED for name in spec], mesh)


def device_names(mesh: Any) -> list[str]:
    """The full names of this client's devices, in the order that `pack` takes them."""
    host = tf.DeviceSpec.from_string(_tf.eager.host_device())
    given = map(tf.DeviceSpec.from_string, mesh.local_devices())
    return [host.make_merged_spec(device).to_string() for device in given]


def queued_layout(layout: Any) -> Any:
    """Where a graph reads a leaf of this layout. TPUs have no queues, so it is their host."""
    mesh = layout.mesh
    return (
        make_layout(read_spec(layout), mesh.host_mesh()) if mesh.device_type() == "TPU" else layout
    )
