"""A network namespace with several addresses and its own /etc/hosts, in place of a cluster."""

import subprocess

import pytest

# Reserved for tests of networks, and known only inside the namespace.
ADDRESSES = [f"198.18.0.{i}" for i in range(1, 4)]
_MOUNT = (
    'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'
)


class PrivateNetwork:
    def __init__(self, shell):
        try:
            subprocess.run(["unshare", "-nmu", "ip", "-V"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs root, namespaces and the ip command: {error}")
        self._lookup = shell.write("hosts: files\npasswd: files\ngroup: files\n", ".conf")
        steps = ["ip link set lo up", *(f"ip address add {a}/32 dev lo" for a in ADDRESSES)]
        script = " && ".join([*steps, "hostname localhost", "echo ready", "exec sleep 3600"])
        holder = shell.start("unshare", "--net", "--uts", "sh", "-c", script).shows("ready")
        self.prefix = ["nsenter", "--target", holder.process.pid, "--net", "--uts"]

    def with_names(self, hosts_file):
        """The prefix of a command that finds names in that file alone, as it is at each look."""
        return [*self.prefix, "unshare", "-m", "sh", "-c", _MOUNT, "sh", hosts_file, self._lookup]
