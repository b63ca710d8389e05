"""Hosts in namespaces, on a bridge that has no way out. Their links can be cut, lossy or slow.

The bridge is in a namespace of its own, the switch. Its only links lead to the hosts, and no
namespace has a default route. Each namespace belongs to a process that ends when its input closes,
so nothing is left if the test is killed.
"""

import json
import shlex
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from subprocess import DEVNULL

from tests.support.namespaces import join

PREFIX, SWITCH_NUMBER = "10.77.0", 254
PROGRAMS = ("ip", "nft", "nsenter", "unshare", "vde_switch", "wirefilter")
START_SECONDS = 30


@cache
def what_is_missing():
    """Returns why this machine cannot make hosts, or an empty string if it can."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"needs {', '.join(missing)}"
    trial = ["unshare", "--net", "--mount", "--uts", "ip", "tuntap", "add", "trial", "mode", "tap"]
    return "needs root" if subprocess.run(trial, capture_output=True).returncode else ""


def _start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, **options))
    stack.callback(process.kill)
    return process


class Host:
    """A host has its own network, name and mounts. It shares the machine's process table."""

    def __init__(self, number, stack):
        self.number, self.name, self.address = number, f"host{number}", f"{PREFIX}.{number}"
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
        holder = _start(stack, command, stdout=subprocess.PIPE)
        assert holder.stdout.readline(), "the namespaces could not be made"
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]

    def run(self, *lines):
        """Runs these shell commands on the host, and returns their output."""
        command = [*self.prefix, "sh", "-ec", "\n".join(lines)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, f"{lines} failed on {self.name}: {done.stderr}"
        return done.stdout

    def call(self, function, *args):
        """Calls the function on this host. The sockets and threads that it makes stay there."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(join, self.pid).result()
            return thread.submit(function, *args).result()

    def list(self, what):
        return json.loads(self.run(f"ip -json -details {what}"))

    def unroutable_packets(self):
        """Counts how often a process on this host has addressed anything outside the network."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])


class Network:
    """This class makes the switch, adds hosts to it, and injects faults. Use it with `with`."""

    def __init__(self):
        self.hosts = []
        self._rules, self._delays = defaultdict(list), {}
        with ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            names = "".join(f"{PREFIX}.{n} host{n}\n" for n in range(1, SWITCH_NUMBER + 1))
            self._etc = {  # No name is looked up anywhere but in this list.
                "hosts": f"127.0.0.1 localhost\n{names}",
                "nsswitch.conf": "hosts: files\n",
                "resolv.conf": "nameserver 127.0.0.1\n",
            }
            for name, text in self._etc.items():
                (self._folder / name).write_text(text)
            self.switch = self._new_host(SWITCH_NUMBER)
            self.switch.run(
                "ip link add switch up type bridge",
                f"ip address add {self.switch.address}/24 dev switch",
            )
            self._stack = self._stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._remove_delays()
        self._stack.close()

    def _new_host(self, number):
        host = Host(number, self._stack)
        present = [name for name in self._etc if Path("/etc", name).exists()]
        host.run(
            *(f"mount --bind {self._folder / name} /etc/{name}" for name in present),
            f"echo {host.name} > /proc/sys/kernel/hostname",
            "ip link set lo up",
        )
        return host

    def add_host(self, *, sees=None):
        """Adds a host. With `sees`, its temporary folders are its own, except for those paths."""
        host = self._new_host(len(self.hosts) + 1)
        self.switch.run(
            f"ip link add {host.name} type veth peer name eth0 netns {host.pid}",
            f"ip link set {host.name} master switch up",
        )
        host.run(f"ip address add {host.address}/24 dev eth0", "ip link set eth0 up")
        if sees is not None:
            self._replace_temporary_folders(host, [Path(path) for path in sees])
        self.hosts.append(host)
        return host

    def _replace_temporary_folders(self, host, kept):
        for folder in dict.fromkeys(map(Path, ("/dev/shm", tempfile.gettempdir(), "/tmp"))):
            (new := self._folder / "new").mkdir(exist_ok=True)
            commands = [["mount", "-t", "tmpfs", "tmpfs", new]]
            for path in (path for path in kept if path.is_relative_to(folder)):
                inside = new / path.relative_to(folder)
                commands += [["mkdir", "-p", inside], ["mount", "--rbind", path, inside]]
            commands.append(["mount", "--no-mtab", "--move", new, folder])
            host.run(*(shlex.join(map(str, command)) for command in commands))
        host.run(shlex.join(["mkdir", "-p", tempfile.gettempdir()]))

    def ways_out(self):
        """Lists each route and each link that could lead out of the network. It sends nothing."""
        found = []
        ports = {link["ifindex"]: link["ifname"] for link in self.switch.list("link")}
        for host in (self.switch, *self.hosts):
            for route in host.list("route show table all"):
                is_local = route["dst"].startswith((f"{PREFIX}.", "127.", "::1", "fe80:", "ff00:"))
                found += [] if is_local and "gateway" not in route else [(host.name, route)]
        for host in self.hosts:
            for link in host.list("link"):
                if link["ifname"] != "lo" and ports.get(link.get("link_index")) != host.name:
                    found.append((host.name, link["ifname"]))
        for link in self.switch.list("link"):
            kind, name = link.get("linkinfo", {}).get("info_kind"), link["ifname"]
            if kind not in ("bridge", "tun") and name not in ("lo", *(h.name for h in self.hosts)):
                found.append((self.switch.name, name))
        return found

    # These methods inject faults. Packets are dropped as they arrive, unknown to the sender.

    def cut(self, one, other):
        self.cut_one_way(one, other)
        self.cut_one_way(other, one)

    def cut_one_way(self, sender, receiver):
        self._drop(receiver, f"ip saddr {sender.address}")

    def reset_connections(self, one, other):
        """Cuts the link so that whoever uses it gets an error, and does not wait."""
        for sender, receiver in ((one, other), (other, one)):
            match = f"ip saddr {sender.address} tcp flags & rst == 0"
            self._drop(receiver, match, "reject with tcp reset")

    def refuse_connections(self, sender, receiver):
        """Acts as a firewall does: the receiver can still connect to the sender."""
        self._drop(receiver, f"ip saddr {sender.address} tcp flags & (syn | ack) == syn")

    def drop_large_packets(self, host):
        """Acts as a switch whose MTU is too small does: connections open, and then stall."""
        self._drop(host, "iifname eth0 meta length > 1000")

    def lose_packets(self, host, percent):
        self._drop(host, f"iifname eth0 numgen random mod 100 < {percent}")

    def unplug(self, host):
        """Cuts the host off from everything, the driver included."""
        self._drop(host, "iifname eth0")
        for other in (self.switch, *self.hosts):
            if other is not host:
                self.cut_one_way(host, other)

    def _drop(self, host, match, verdict="drop"):
        self._rules[host].append(f"{match} counter {verdict};")
        chain = " ".join(["type filter hook input priority 0;", *self._rules[host]])
        rules = f"flush ruleset; table ip faults {{ chain input {{ {chain} }}; }}"
        host.run(f"nft {shlex.quote(rules)}")

    def dropped_packets(self, host):
        """Counts the packets that were dropped at this host since its last fault was injected."""
        entries = json.loads(host.run("nft --json list ruleset"))["nftables"]
        parts = (part for entry in entries for part in entry.get("rule", {}).get("expr", ()))
        return sum(part["counter"]["packets"] for part in parts if "counter" in part)

    def delay(self, host, milliseconds, jitter=0):
        """Delays both directions of the host's link. It uses `wirefilter`, and needs no netem."""
        assert host not in self._delays
        near, far, bridge = (f"{name}{host.number}" for name in ("near", "far", "delay"))
        self.switch.run(
            f"ip link add {bridge} up type bridge",
            f"ip tuntap add {near} mode tap; ip link set {near} master {bridge} up",
            f"ip tuntap add {far} mode tap; ip link set {far} master switch up",
        )
        stack = self._delays[host] = ExitStack()
        stack.callback(self.switch.run, *(f"ip link delete {name}" for name in (near, far, bridge)))
        hub = Path(tempfile.mkdtemp(dir=self._folder), "hub")
        commands = {
            near: ["vde_switch", "--hub", "--tap", near, "--sock", hub],
            far: ["wirefilter", "-v", f"{hub}:tap://{far}", "-d", f"{milliseconds}+{jitter}"],
        }
        for tap, command in commands.items():
            _start(stack, [*self.switch.prefix, *command], stdout=DEVNULL, stderr=DEVNULL)
            deadline = time.monotonic() + START_SECONDS
            while not (hub / "ctl").exists() or "LOWER_UP" not in self._flags_of(tap):
                assert time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.02)
        self.switch.run(f"ip link set {host.name} master {bridge}")
        stack.callback(self.switch.run, f"ip link set {host.name} master switch")

    @property
    def has_delay(self):
        return bool(self._delays)

    def _flags_of(self, link):
        return self.switch.list(f"link show {link}")[0]["flags"]

    def repair(self):
        """Ends every fault."""
        while self._rules:
            self._rules.popitem()[0].run("nft flush ruleset")
        self._remove_delays()

    def _remove_delays(self):
        while self._delays:
            self._delays.popitem()[1].close()
